"""Fit on the first few images of each class folder, and label the rest, by the command line."""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

COMMAND = [sys.executable, "-m", "fsl_wfrm"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `fit`.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shot", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="a folder for the model files")
    options, flags = parser.parse_known_args()
    classes = [sorted(folder.iterdir()) for folder in sorted(options.folder.absolute().glob("*/"))]
    queries = [path for paths in classes for path in paths[options.shot :]]

    with tempfile.TemporaryDirectory() as scratch:
        support = Path(scratch) / "support.csv"
        with support.open("w", newline="", encoding="utf-8") as file:
            rows = ((path, path.parent.name) for paths in classes for path in paths[: options.shot])
            csv.writer(file).writerows(rows)
        for method in ("protonet", "wfrm"):
            model = (options.keep or Path(scratch)) / f"{method}.safetensors"
            fit = [*COMMAND, "fit", support, "--out", model, "--method", method, *flags]
            subprocess.run(fit, stdout=sys.stderr, check=True)
            output = subprocess.check_output(
                [*COMMAND, "predict", model, *queries, "--format=json"]
            )
            right = sum(row["label"] == Path(row["path"]).parent.name for row in json.loads(output))
            print(f"{method}: {right} of {len(queries)} ({right / len(queries):.1%})", flush=True)


if __name__ == "__main__":
    main()
