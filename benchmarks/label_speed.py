"""How soon `label` opens and answers, and its peak memory on Linux, with 200 images labelled.

The pool is scikit-learn's 1,797 digits, linked again and again under other names. Every link has
its own row of features, and no step's cost depends on their values.
"""

import argparse
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import httpx
from sklearn.datasets import load_digits

from fsl_wfrm import LabelProject
from fsl_wfrm.fewshot.digits import IMAGE_SIZE, write_digits
from fsl_wfrm.fewshot.labelling.cache import Cache

LABELS = 200
PAUSES, LONG_PAUSES = (0.5,) * 15, (10.2, 10.6)
"""Before each timed label. The long ones end while the model is being fitted in the background."""


def prepare(out: Path, count: int) -> None:
    """Only the first of each digit's links is encoded, and the others are given its features."""
    write_digits(out / "digits")
    files, targets = sorted(out.resolve().glob("digits/*.png")), load_digits().target
    names = [f"{targets[row % len(files)]}/{row}.png" for row in range(count)]

    def link(rows: range) -> None:
        for row in rows:
            if not (path := out / "images" / names[row]).is_symlink():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.symlink_to(files[row % len(files)])

    link(range(len(files)))
    with LabelProject(out / "images", out / "project", image_size=IMAGE_SIZE) as project:
        project.encode()
        while project.journal.steps:
            project.undo()
        for label in map(str, range(10)):
            project.label([name for name in names[:LABELS] if name[0] == label], label)
    link(range(count))
    cache = Cache(*out.glob("project/features-*.sqlite"))
    known = {name: (stamp, digest) for name, stamp, digest, _ in cache.known()}
    cache.add([(name, *known[names[row % len(files)]]) for row, name in enumerate(names)], {})
    cache.close()


def measure(out: Path) -> dict[str, float]:
    command = ["-m", "fsl_wfrm", "label", out / "images", "--out", out / "project", "--no-browser"]
    began, found, waits = time.perf_counter(), {}, []
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            client = httpx.Client(base_url=url, trust_env=False, timeout=120)
            client.get("").raise_for_status()
            found["Seconds to the page"] = time.perf_counter() - began
            while not (state := client.get("state").json())["isReady"]:
                time.sleep(0.1)
            listing = client.get("suggestions").json()
            found["Seconds to the first suggestion"] = time.perf_counter() - began
            client.get("model.safetensors").raise_for_status()  # Each launch fits it once.
            for pause in (*PAUSES, *LONG_PAUSES):
                time.sleep(pause)
                image, began = listing["images"][0], time.perf_counter()
                action = {"action": "label", "revision": listing["revision"], "is_new": True}
                action |= {"images": [image["id"]], "name": Path(image["name"]).parent.name}
                client.post("actions", json=action).raise_for_status()
                listing = client.get("suggestions").json()
                waits.append(time.perf_counter() - began)
            status = Path(f"/proc/{process.pid}/status").read_text()
        finally:
            process.kill()
    usual, during_fits = waits[: len(PAUSES)], waits[len(PAUSES) :]
    return found | {
        "Images": state["encoded"],
        "Seconds from a label to the next suggestions, median": statistics.median(usual),
        "At worst": max(usual),
        "At worst while the model is fitted": max(during_fits),
        "Peak GB": int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e9,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=10_000, help="At least 1,797.")
    parser.add_argument("--out", type=Path, default=Path("runs/label-speed"))
    options = parser.parse_args()
    prepare(out := options.out / str(options.images), options.images)
    for name, value in measure(out).items():
        print(f"{name}: {round(value, 2)}")


if __name__ == "__main__":
    main()
