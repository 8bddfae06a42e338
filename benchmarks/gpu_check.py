"""The CUDA tests, the speed benchmark and a real accuracy run, from local files in ten minutes."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

SECONDS = 580


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", required=True, help="a local file or folder")
    parser.add_argument("--data", required=True, help="a store, or anything that `convert` takes")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    if not all(path and Path(path).exists() for path in (options.backbone, options.data)):
        sys.exit("Usage: make gpu-check BACKBONE=weights.safetensors DATA=omniglot.zip")
    import torch

    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA GPU.")
    out, store, deadline = options.out, options.data, time.monotonic() + SECONDS
    out.mkdir(parents=True, exist_ok=True)

    def run(name: str, *arguments: object, limit: float) -> bool:
        """Run a module into a log. Running out of time is a failure."""
        command, log = [sys.executable, "-m", *map(str, arguments)], out / f"{name}.log"
        with log.open("w") as file:
            try:
                status = subprocess.call(
                    command,
                    stdout=file,
                    stderr=subprocess.STDOUT,
                    env=os.environ | {"HF_HUB_OFFLINE": "1"},
                    timeout=max(1, min(limit, deadline - time.monotonic())),
                )
            except subprocess.TimeoutExpired:
                status = "out of time"
        print(f"== {name}: {status or 'passed'}", *log.read_text().splitlines()[-20:], sep="\n")
        return status == 0

    modules = [path for path in Path("tests").rglob("test_*.py") if _uses_cuda(path)]
    weights, speed = ("--backbone", options.backbone), "benchmarks.speed"
    vits16 = ("--backbone", "random:vit_small_patch16_224")
    passed = [
        run("tests", "pytest", "-q", "-m", "cuda", *modules, limit=150),
        run("speed", speed, *weights, limit=90),
        run("speed-vits16", speed, *vits16, "--support", 330, limit=50),
        run(
            "memory",
            speed,
            *weights,
            "--support",
            500,
            "--max-memory",
            "4GB",
            "--against",
            limit=60,
        ),
    ]
    if Path(store).suffix != ".h5":
        store = out / "store.h5"
        convert = ("convert", options.data, store, "--split", "test", "--overwrite")
        passed.append(run("convert", "fsl_wfrm", *convert, limit=40))
    for precision in ("bf16", "fp32"):
        flags = ("--method", "protonet,wfrm", "--episodes", 20, "--precision", precision)
        evaluate = ("evaluate", store, "--out", out / precision, *weights, *flags)
        passed.append(run(f"accuracy-{precision}", "fsl_wfrm", *evaluate, limit=SECONDS))
    passed.append(run("precision", "benchmarks.paired", out / "fp32", out / "bf16", limit=10))
    sys.exit(not all(passed))


def _uses_cuda(path: Path) -> bool:
    """Other test modules import packages that a GPU machine may lack."""
    return any(word in path.read_text(encoding="utf-8") for word in ("DEVICES", "mark.cuda"))


if __name__ == "__main__":
    main()
