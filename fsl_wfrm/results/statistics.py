"""Meta-Dataset's interval."""

import math
from collections.abc import Sequence
from statistics import fmean, pstdev


def mean_and_ci95(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean, and 1.96·σ/√n with the population's σ. One value gives no interval."""
    half_width = 1.96 * pstdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return fmean(values), half_width
