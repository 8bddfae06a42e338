"""95% intervals."""

import math
from collections.abc import Sequence
from statistics import fmean, pstdev


def mean_and_ci95(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean, and Meta-Dataset's 1.96·σ/√n (population σ). One value gives no interval."""
    half_width = 1.96 * pstdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return fmean(values), half_width


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """The 95% interval of a share, which stays honest for few trials and near 0 or 1."""
    z = 1.96
    centre = successes + z**2 / 2
    spread = z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4)
    return max(0, centre - spread) / (trials + z**2), min(1, (centre + spread) / (trials + z**2))
