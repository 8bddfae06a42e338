"""95% intervals."""

import math
from collections.abc import Sequence
from statistics import fmean

STUDENT, META_DATASET = INTERVALS = ("student", "meta-dataset")
_Z = 1.96

Mean = tuple[float, float | None]
"""A mean, and the half-width of its interval if there is one."""


def mean_and_ci95(values: Sequence[float], interval: str = STUDENT, floor: float = 0) -> Mean:
    return mean_of_means([values], interval, [floor])


def mean_of_means(
    samples: Sequence[Sequence[float]], interval: str, floors: Sequence[float]
) -> Mean:
    """The unweighted mean of independent samples. A sample of one value gives no interval.

    Student's has Welch's degrees of freedom, which are n − 1 for one sample, and is no narrower
    than the samples' `floors` allow. Meta-Dataset's is 1.96·σ/√n with the population's σ.
    """
    mean, counts = fmean(map(fmean, samples)), [len(sample) for sample in samples]
    if min(counts) < 2:
        return mean, None
    variances = [_variance(sample) for sample in samples]
    if interval == META_DATASET:
        total = sum(v / n for v, n in zip(variances, counts, strict=True))
        return mean, _Z * math.sqrt(total) / len(samples)
    from scipy.special import stdtrit  # Slow to import.

    squared_errors = [v / (n - 1) for v, n in zip(variances, counts, strict=True)]
    total, half_width = sum(squared_errors), 0.0
    if total:
        shares = ((e / total) ** 2 / (n - 1) for e, n in zip(squared_errors, counts, strict=True))
        half_width = float(stdtrit(1 / sum(shares), 0.975)) * math.sqrt(total)
    return mean, max(half_width, math.hypot(*floors)) / len(samples)


def sampling_floor(episodes: Sequence[tuple[Sequence[int], float]]) -> float:
    """The half-width, in percent, that the draw of the queries alone gives a mean over episodes.

    Each episode has a count for each class, and its mean number of queries a class. For an accuracy
    the counts are of right answers. For a gain they are differences of those, and so show the
    fewest queries on which the two methods can have disagreed.
    """
    variance, queries = 0.0, 0.0
    for counts, query in episodes:
        size = query * len(counts)
        variance += (sum(map(abs, counts)) - sum(counts) ** 2 / size) / size**2
        queries += size
    return max(100 * _Z * math.sqrt(variance) / len(episodes), rule_of_three(queries))


def rule_of_three(trials: float) -> float:
    """How common, in percent, something can be and yet not turn up once in so many trials."""
    return 100 * min(1, 3 / trials)


def _variance(values: Sequence[float]) -> float:
    """The population's. That of `statistics` works in fractions, which is slow."""
    mean = fmean(values)
    return fmean((value - mean) ** 2 for value in values)
