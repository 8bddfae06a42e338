"""Meta-Dataset's rule for the numbers of query and support images (Triantafillou et al., 2020)."""

import math
from collections.abc import Sequence

MIN_WAY = 5
MAX_WAY = 50
MAX_QUERY = 10
MAX_SUPPORT = 500
MAX_BUDGET_PER_CLASS = 100


def query_size(sizes: Sequence[int]) -> int:
    return min(MAX_QUERY, min(sizes) // 2)


def support_shots(
    sizes: Sequence[int], query: int, beta: float, alphas: Sequence[float]
) -> list[int]:
    """Shots per class: a budget set by `beta`, shared out by class size times exp(alpha)."""
    remaining = [size - query for size in sizes]
    wanted = sum(int(beta * min(MAX_BUDGET_PER_CLASS, left)) + 1 for left in remaining)
    spare = max(0, min(MAX_SUPPORT, wanted) - len(sizes))
    weights = [size * math.exp(alpha) for size, alpha in zip(sizes, alphas, strict=True)]
    total = math.fsum(weights)
    return [
        min(int(weight / total * spare) + 1, left)
        for weight, left in zip(weights, remaining, strict=True)
    ]
