"""Deep CORAL (Sun and Saenko, 2016), as in DomainBed: sources' features get the same moments."""

from dataclasses import dataclass
from itertools import combinations
from typing import ClassVar

import torch
from torch import Tensor

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, descend
from fsl_wfrm.dg.algorithms.search import Space, power
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.objective import Losses


@dataclass(frozen=True)
class CORAL(Algorithm):
    penalty: float = 1.0

    space: ClassVar[Space] = {"penalty": power(10, -1, 1)}

    def least_sources(self) -> int:
        return 2

    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        losses = learner.losses(batch)
        pairs = combinations(losses.features.split(batch.sizes), 2)
        distance = torch.stack([moment_distance(x, y) for x, y in pairs]).mean()
        descend(learner.optimiser, losses.mixed.mean() + self.penalty * distance)
        return losses


def moment_distance(x: Tensor, y: Tensor) -> Tensor:
    """Between two sets of rows: the mean squared difference of means, plus that of covariances."""
    means, covariances = x.mean(dim=0) - y.mean(dim=0), _covariance(x) - _covariance(y)
    return means.square().mean() + covariances.square().mean()


def _covariance(rows: Tensor) -> Tensor:
    centred = rows - rows.mean(dim=0)  # torch.cov would wait for a GPU.
    return centred.T @ centred / (len(rows) - 1)
