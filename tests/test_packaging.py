"""The project as users install it, run from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import httpx
import pytest

from tests.helpers import ROOT, write_classes

STATIC = ROOT / "fsl_wfrm/web/static/label"
ENVIRONMENT = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
# As git on Windows checks out by default.
WITHOUT_LINKS = {"GIT_CONFIG_PARAMETERS": "'core.symlinks=false'"}


def run(*command, cwd, **variables):
    environment = ENVIRONMENT | variables
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree, committed or not."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    copy = tmp_path_factory.mktemp("repository")
    names = run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).split("\0")
    for name in filter(lambda name: name and (ROOT / name).exists(), names):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run("git", *identity, "-c", "commit.gpgsign=false", "commit", "-m", "Snapshot", cwd=copy)
    return copy


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, repository, tmp_path_factory):
    """The bin folder of a new environment that borrows this one's dependencies."""
    folder = tmp_path_factory.mktemp(request.param)
    venv.create(folder, symlinks=True)
    source = f"git+{repository.as_uri()}"
    if request.param == "wheel":  # By way of a source archive, as a release is.
        run(sys.executable, "-m", "build", "--no-isolation", "-o", folder, repository, cwd=folder)
        (source,) = folder.glob("*.whl")
    # A plain path entry: this environment's own editable install, a .pth file, stays out.
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ("--no-deps", "--no-build-isolation", "--ignore-installed")
    run(
        folder / "bin/python", "-m", "pip", "install", *options, source, cwd=folder, **WITHOUT_LINKS
    )
    return folder / "bin"


def test_every_module_is_installed_and_nothing_at_the_top_level(installed, tmp_path):
    modules = [
        ".".join(Path(folder, name).relative_to(ROOT).with_suffix("").parts)
        for folder, _, names in os.walk(ROOT / "fsl_wfrm", followlinks=True)
        for name in names
        if name.endswith(".py")
    ]
    assert "fsl_wfrm.episodes.convert.raw.omniglot" in modules
    code = (
        "import importlib, sys\nfor m in sys.argv[1:]: print(importlib.import_module(m).__file__)"
    )
    files = run(installed / "python", "-c", code, *modules, cwd=tmp_path).splitlines()
    assert len(files) == len(modules)
    assert all(Path(file).is_relative_to(installed.parent) for file in files)
    (packages,) = installed.parent.glob("lib/python*/site-packages")
    assert [p.name for p in packages.iterdir() if p.is_dir() and not p.suffix] == ["fsl_wfrm"]
    assert "demo" in run(installed / "fsl-wfrm", "--help", cwd=tmp_path)


IN_TURN = """
import json, sys
from fsl_wfrm.cli import app
for command in json.loads(sys.argv[1]):
    app(command, standalone_mode=False)
"""


def test_commands_work_with_their_templates_and_static_files(installed, tiny_backbone, tmp_path):
    write_classes(tmp_path / "photos", dict.fromkeys(["cat", "dog"], 6), noise=30)
    tiny = ["--backbone", str(tiny_backbone), "--image-size", "32"]
    sampling = ["--method", "protonet", "--way", "2", "--shot", "1", "--episodes", "2"]
    commands = [
        ["evaluate", "photos", "--out", "run", *sampling, *tiny],
        ["report", "run", "--format", "html", "--projection", "pca"],
        ["fit", "photos", "--out", "model.safetensors", *tiny],
        ["predict", "model.safetensors", "photos", "--html", "sheet.html"],
        ["label", "photos", "--out", "project", "--no-browser", *tiny],
    ]
    # In one process, since importing torch is most of the work.
    command = [installed / "python", "-c", IN_TURN, json.dumps(commands)]
    options = {"cwd": tmp_path, "env": ENVIRONMENT, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as process:
        try:
            printed = ""
            while not (line := process.stdout.readline()).startswith("http://127.0.0.1"):
                assert line, "A command failed."
                printed += line
            with httpx.Client(base_url=line.strip(), trust_env=False, timeout=60) as page:
                assert page.get("").content == (STATIC / "index.html").read_bytes()
                for path in STATIC.rglob("*.*"):
                    served = page.get(f"static/{path.relative_to(STATIC)}")
                    assert served.content == path.read_bytes()
                assert page.get("images/0/small").headers["content-type"].startswith("image/")
        finally:
            process.terminate()
    assert process.returncode == 0
    report = printed[printed.lower().index("<!doctype html>") : printed.index("</html>")]
    assert "protonet" in report
    assert "<img" in report
    assert (tmp_path / "sheet.html").read_text(encoding="utf-8").count("<img") == 12


@pytest.mark.weights
@pytest.mark.parametrize("installed", ["wheel"], indirect=True)
def test_the_demo_runs_with_pretrained_weights(installed, tmp_path):
    flags = ("--episodes", "1", "--steps", "2", "--html", "demo.html")
    table = run(installed / "fsl-wfrm", "demo", *flags, cwd=tmp_path)
    accuracies = {row[1]: float(row[3]) for row in map(str.split, table.splitlines()[1:])}
    assert list(accuracies) == ["protonet", "instant", "wfrm-plus"]
    assert min(accuracies.values()) > 40  # Chance is 20.
    assert [path.name for path in tmp_path.iterdir()] == ["demo.html"]


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_refuses_an_old_python_before_it_makes_an_environment(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / "pyproject.toml").write_text('requires-python = ">=3.99"\n')
    command = ["make", "demo", f"PYTHON={sys.executable}"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode != 0
    assert "is not Python 3.99 or later" in result.stderr
    assert not (tmp_path / ".venv").exists()


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("target", ["demo", "test"])
def test_make_takes_pytorch_first_from_an_index_that_is_given(target, tmp_path):
    def installs(*variables):
        plan = run("make", "--dry-run", target, *variables, cwd=tmp_path).splitlines()
        return [line for line in plan if "pip install" in line]

    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (project,) = installs("TORCH_INDEX=")
    torch = ".venv/bin/pip install torch torchvision --index-url 'file:///cpu'"
    assert installs("TORCH_INDEX=file:///cpu") == [torch, project]
