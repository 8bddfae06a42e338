"""The ways to meta-train: what `--recipe` names."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from fsl_wfrm.images.augment import Augmentation

PMF_WARM_UP = 10_000
"""P>M>F warms up for 5 of its 100 epochs, and an epoch is at least 2,000 episodes."""


@dataclass(frozen=True)
class MetaRecipe:
    optimiser: Callable[[list[nn.Parameter]], torch.optim.Optimizer]
    lr: float
    rate: Callable[[float, int, int], float]
    """From `lr`, a step counted from 0, and the number of steps."""
    max_gradient_norm: float = math.inf
    augmentation: Augmentation | None = None
    learned_scale: float | None = None
    """Where the scale of the cosines starts, if it is learned."""


def plain_rate(lr: float, step: int, steps: int) -> float:
    """A straight rise for a tenth, then half a cosine that would reach 0 one step after the end."""
    rise = math.ceil(0.1 * steps)
    if step < rise:
        return lr * ((step + 1) / rise)
    return lr * ((1 + math.cos(math.pi * (step + 1 - rise) / (steps + 1 - rise))) / 2)


def pmf_rate(lr: float, step: int, steps: int) -> float:
    """timm's cosine over the whole length, with a straight rise in place of its start."""
    floor, rise = min(lr, 1e-6), max(PMF_WARM_UP, math.ceil(steps / 20))
    share = step / rise if step < rise else (1 + math.cos(math.pi * step / steps)) / 2
    return floor + (lr - floor) * share


META_RECIPES = {
    "plain": MetaRecipe(
        partial(torch.optim.Adam, fused=True), lr=2e-5, rate=plain_rate, max_gradient_norm=1.0
    ),
    # Hu et al., CVPR 2022. Their rate of 5e-5 is for eight episodes a step, and their code
    # divides it by eight for one.
    "pmf": MetaRecipe(
        partial(torch.optim.SGD, momentum=0.9),
        lr=6.25e-6,
        rate=pmf_rate,
        augmentation=Augmentation(least_area=0.08, flip=0.5, jitter=0.4, jitters_hue=False),
        learned_scale=10.0,
    ),
}
