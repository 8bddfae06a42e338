"""Figures across datasets."""

import math
from collections.abc import Sequence
from statistics import fmean

from fsl_wfrm.results.run import Row
from fsl_wfrm.results.statistics import tied_ranks

OVERALL = "overall"


def overall_rows(rows: Sequence[Row], name: str = OVERALL) -> list[Row]:
    """The unweighted mean and the average rank of each method that has every dataset."""
    datasets = list(dict.fromkeys(row["dataset"] for row in rows))
    by_method: dict[str, dict[str, Row]] = {}
    for row in rows:
        by_method.setdefault(row["method"], {})[row["dataset"]] = row
    complete = {method: own for method, own in by_method.items() if len(own) == len(datasets)}
    ranks = [
        tied_ranks([(own[key]["accuracy"], own[key]["ci95"] or 0) for own in complete.values()])
        for key in datasets
    ]

    result = []
    for position, (method, by_dataset) in enumerate(complete.items()):
        own = list(by_dataset.values())
        row = {"dataset": name, "method": method, "episodes": sum(r["episodes"] for r in own)}
        row["accuracy"], row["ci95"] = _combined(own, "accuracy", "ci95")
        if "gain" in own[0]:
            row["gain"], row["gain_ci95"] = _combined(own, "gain", "gain_ci95")
        row["rank"] = fmean(rank[position] for rank in ranks)
        if any(r.get("partial") for r in own):
            row["partial"] = True
        result.append(row)
    return result


def _combined(rows: Sequence[Row], mean: str, half_width: str) -> tuple[float | None, float | None]:
    """Datasets are independent, so their half-widths add in quadrature."""
    means, widths = ([row[key] for row in rows] for key in (mean, half_width))
    return (
        None if None in means else fmean(means),
        None if None in widths else math.hypot(*widths) / len(rows),
    )
