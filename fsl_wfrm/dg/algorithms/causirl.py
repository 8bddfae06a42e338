"""CausIRL (Chevalley et al., 2022): two random mixtures of the sources get the same features.

As in DomainBed, each source's batch is cut at random. `distance` is `coral` or `mmd`.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, descend
from fsl_wfrm.dg.algorithms.coral import moment_distance
from fsl_wfrm.dg.algorithms.search import Space, power
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.objective import Losses
from fsl_wfrm.errors import require_choice


def kernel_distance(x: Tensor, y: Tensor) -> Tensor:
    """The squared MMD between two sets of rows, under a sum of seven Gaussian kernels."""

    def similarity(a: Tensor, b: Tensor) -> Tensor:
        squares = (a.square().sum(1, keepdim=True) + b.square().sum(1) - 2 * a @ b.T).clamp(min=0)
        return torch.stack([(-(10.0**e) * squares).exp().mean() for e in range(-3, 4)]).sum()

    return similarity(x, x) + similarity(y, y) - 2 * similarity(x, y)


_DISTANCES = {"coral": moment_distance, "mmd": kernel_distance}


@dataclass(frozen=True)
class CausIRL(Algorithm):
    penalty: float = 1.0
    distance: str = "coral"

    space: ClassVar[Space] = {"penalty": power(10, -1, 1)}

    def __post_init__(self) -> None:
        require_choice("distance", self.distance, _DISTANCES)

    def least_sources(self) -> int:
        return 2

    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        losses = learner.losses(batch)
        sets = losses.features.split(batch.sizes)
        cut = [h.tensor_split([int(torch.randint(len(h), ()))]) for h in sets]
        fronts, backs = (torch.cat(parts) for parts in zip(*cut, strict=True))
        loss = losses.mixed.mean()
        if min(len(fronts), len(backs)) > 1:
            loss = loss + self.penalty * _DISTANCES[self.distance](fronts, backs)
        descend(learner.optimiser, loss)
        return losses
