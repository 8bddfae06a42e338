"""The paired change in accuracy between two runs that differ in precision or weights alone."""

import argparse
import sys
from pathlib import Path

from fsl_wfrm.results import load_run
from fsl_wfrm.results.statistics import mean_and_ci95


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", type=Path)
    parser.add_argument("after", type=Path)
    options = parser.parse_args()
    first, second = load_run(options.before), load_run(options.after)
    differences = first.manifest.differences(second.manifest)
    if [difference.split()[0] for difference in differences] not in (["precision"], ["weights"]):
        sys.exit(f"The runs must differ in precision or weights alone, not in: {differences}")
    pooled: list[float] = []
    for row in first.summary():
        before, after = (run.accuracies(row["dataset"], row["method"]) for run in (first, second))
        changes = [after[index] - before[index] for index in before if index in after]
        pooled += changes
        if len(changes) > 1:
            mean, half_width = mean_and_ci95(changes)
            print(
                f"{row['dataset']} {row['method']}: {mean:+.2f} ± {half_width:.2f} points over "
                f"{len(changes)} episodes, from {row['accuracy']:.2f}"
            )
    if len(pooled) > 1:
        mean, half_width = mean_and_ci95(pooled)
        print(f"all: {mean:+.2f} ± {half_width:.2f} points over {len(pooled)} scores")


if __name__ == "__main__":
    main()
