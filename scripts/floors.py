"""Print pip constraints that hold each of the users' dependencies at its lowest allowed version."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))[
    "project"
]
extras = project["optional-dependencies"]
for requirement in project["dependencies"] + extras["heic"] + extras["onnx"] + extras["web"]:
    name, floor = requirement.split(">=")
    print(f"{name}=={floor}")
