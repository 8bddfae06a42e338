"""The distributions of DomainBed's random search."""

from collections.abc import Callable, Mapping

import numpy as np

Draw = Callable[[np.random.Generator], float]
Space = Mapping[str, Draw | str]
"""A name in place of a distribution stands for the recipe's of that name."""


def uniform(low: float, high: float) -> Draw:
    return lambda rng: float(rng.uniform(low, high))


def power(base: float, low: float, high: float) -> Draw:
    return lambda rng: float(base ** rng.uniform(low, high))


def whole(draw: Draw) -> Draw:
    return lambda rng: int(draw(rng))


def one_of(*values: float) -> Draw:
    return lambda rng: values[rng.integers(len(values))]
