"""How often the reports' 95% intervals cover the truth, by simulation on a run's real scores.

The run's episodes stand for the population, so its means are the truth. Each trial picks a method
and another as its baseline, and draws new runs of each dataset from them, with replacement.
"""

import argparse
from collections import defaultdict
from functools import cache
from operator import sub
from pathlib import Path
from random import Random
from statistics import fmean

from fsl_wfrm.report.tables import markdown
from fsl_wfrm.results import Run, load_run
from fsl_wfrm.results.statistics import INTERVALS, mean_of_means, sampling_floor

ROWS = ("mean", "gain", "overall mean", "overall gain")


@cache
def population(run: Run, dataset: str, method: str, baseline: str | None) -> list[tuple]:
    """Each episode's accuracy or gain, with what `sampling_floor` needs of it."""
    own = run.scores_of(dataset, method)
    if baseline is None:
        return [(score.accuracy, (score.correct, score.query)) for score in own]
    pairs = zip(own, run.scores_of(dataset, baseline), strict=True)
    return [
        (a.accuracy - b.accuracy, (list(map(sub, a.correct, b.correct)), a.query)) for a, b in pairs
    ]


def coverage(run: Run, episodes: int, interval: str, trials: int) -> dict[str, float]:
    """In percent, for each of `ROWS`."""
    random, covered = Random(0), defaultdict(list)
    for _ in range(trials):
        method, other = random.sample(run.methods(), 2)
        for name, baseline in (("mean", None), ("gain", other)):
            samples, floors, truths = [], [], []
            for dataset in run.manifest.planned:
                everything = population(run, dataset, method, baseline)
                values, counts = zip(*random.choices(everything, k=episodes), strict=True)
                samples.append(values)
                floors.append(sampling_floor(counts))
                truths.append(fmean(value for value, _ in everything))
                mean, half_width = mean_of_means([values], interval, floors[-1:])
                covered[name].append(abs(mean - truths[-1]) <= half_width)
            mean, half_width = mean_of_means(samples, interval, floors)
            covered[f"overall {name}"].append(abs(mean - fmean(truths)) <= half_width)
    return {name: 100 * fmean(covered[name]) for name in ROWS}


def table(run: Run, sizes: list[int], trials: int) -> str:
    lines = [["Interval", "Episodes", *(name.capitalize() for name in ROWS)]]
    for interval in INTERVALS:
        for episodes in sizes:
            shares = coverage(run, episodes, interval, trials).values()
            lines.append([f"`{interval}`", str(episodes), *(f"{share:.1f}" for share in shares)])
    return markdown(lines, left=1)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run of two or more methods")
    parser.add_argument("--episodes", type=int, nargs="+", default=[3, 6, 10, 600])
    parser.add_argument("--trials", type=int, default=2000)
    options = parser.parse_args(arguments)
    print(table(load_run(options.run), options.episodes, options.trials))


if __name__ == "__main__":
    main()
