"""Figures across datasets or methods: means, ranks and Visual Decathlon's score."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean

from fsl_wfrm.results.domains import DomainRun
from fsl_wfrm.results.run import Row, Run
from fsl_wfrm.results.statistics import META_DATASET, STUDENT

OVERALL = "overall"
_BASELINE_ERRORS = {
    "imagenet12": 40.13,
    "cifar100": 17.88,
    "daimlerpedcls": 7.18,
    "gtsrb": 2.47,
    "omniglot": 12.31,
    "svhn": 3.45,
    "aircraft": 39.66,
    "dtd": 44.47,
    "vgg-flowers": 18.59,
    "ucf101": 48.80,
}

IsTied = Callable[[Row, Row], bool]
"""Whether the second of two rows cannot be told from the first, which is the more accurate."""


def overall_rows(
    run: Run,
    datasets: Sequence[str],
    baseline: str | None = None,
    interval: str = STUDENT,
    name: str = OVERALL,
) -> list[Row]:
    """The unweighted mean and the average rank of each method that has all these datasets."""
    found = (run.row(name, datasets, method, baseline, interval) for method in run.methods())
    totals = [row for row in found if row]
    ranks = []
    for dataset in datasets:
        rows = [run.row(dataset, [dataset], total["method"], None, interval) for total in totals]
        ranks.append(tied_ranks(rows, tie_rule(run, [dataset], interval)))
    return [row | {"rank": fmean(own[row["method"]] for own in ranks)} for row in totals]


def overall_published_rows(rows: Sequence[Row], name: str = OVERALL) -> list[Row]:
    """The same by the leaderboard's rules, from every method's figures on every dataset."""
    ranks = [
        tied_ranks([row for row in rows if row["dataset"] == dataset], _is_tied_unpaired)
        for dataset in dict.fromkeys(row["dataset"] for row in rows)
    ]
    totals = []
    for method in dict.fromkeys(row["method"] for row in rows):
        own = [row for row in rows if row["method"] == method]
        total = {"dataset": name, "method": method, "accuracy": fmean(r["accuracy"] for r in own)}
        total["ci95"] = math.hypot(*(row["ci95"] for row in own)) / len(own)
        totals.append(total | {"rank": fmean(rank[method] for rank in ranks)})
    return totals


def tied_ranks(rows: Sequence[Row], is_tied: IsTied) -> dict[str, float]:
    """By method. The best that is left shares its rank with those that are tied with it.

    Ties do not chain.
    """
    ranks: dict[str, float] = {}
    while left := [row for row in rows if row["method"] not in ranks]:
        tied = best_and_ties(left, is_tied)
        ranks |= dict.fromkeys(tied, len(ranks) + (len(tied) + 1) / 2)
    return ranks


def best_and_ties(rows: Sequence[Row], is_tied: IsTied) -> list[str]:
    best = max(rows, key=lambda row: row["accuracy"])
    return [row["method"] for row in rows if row is best or is_tied(best, row)]


def tie_rule(run: Run, datasets: Sequence[str], interval: str) -> IsTied:
    """For rows of the mean over `datasets`."""
    is_unpaired = interval == META_DATASET
    return _is_tied_unpaired if is_unpaired else partial(_is_tied_paired, run, datasets)


def _is_tied_paired(run: Run, datasets: Sequence[str], best: Row, other: Row) -> bool:
    paired = run.gain(datasets, best["method"], other["method"], STUDENT)
    if paired is None:
        return _is_tied_unpaired(best, other)
    gain, half_width = paired
    return half_width is None or gain <= half_width  # One pair can tell nothing.


def _is_tied_unpaired(best: Row, other: Row) -> bool:
    half_width = math.hypot(best["ci95"] or 0, other["ci95"] or 0)
    return bool(best["accuracy"] - other["accuracy"] <= half_width)


def overall_dg_rows(
    run: DomainRun, baseline: str | None = None, interval: str = STUDENT
) -> list[Row]:
    """Each seed's mean over the targets, for the seeds that have them all."""
    targets = run.manifest.targets
    methods = run.manifest.methods if targets else ()
    found = (run.row(OVERALL, targets, method, baseline, interval) for method in methods)
    rows = [row for row in found if row]
    if all(run.manifest.datasets[t].get("decathlon") and t in _BASELINE_ERRORS for t in targets):
        for row in rows:
            seeds = run.by_seed(targets, row["method"]).values()
            row["decathlon_score"] = fmean(map(decathlon_score, seeds))
    return rows


def decathlon_score(accuracies: Mapping[str, float]) -> float:
    """Rebuffi et al., 2017: 1,000 for a dataset at 100%, and 0 at twice the baseline's error."""
    return sum(
        1000 * max(0, 1 - (100 - accuracy) / (2 * _BASELINE_ERRORS[name])) ** 2
        for name, accuracy in accuracies.items()
    )
