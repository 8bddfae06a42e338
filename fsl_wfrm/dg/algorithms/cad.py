"""The contrastive adversarial domain bottleneck (Ruan et al., 2022), as in DomainBed.

It rewards features whose nearest neighbours come from other sources.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, descend
from fsl_wfrm.dg.algorithms.search import Space, one_of
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.objective import Losses
from fsl_wfrm.errors import require_positive
from fsl_wfrm.runtime.devices import upload

_BASE_TEMPERATURE = 0.07


@dataclass(frozen=True)
class CAD(Algorithm):
    penalty: float = 0.1
    temperature: float = 0.1

    space: ClassVar[Space] = {
        "penalty": one_of(1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0),
        "temperature": one_of(0.05, 0.1),
    }

    def __post_init__(self) -> None:
        require_positive("The option temperature", self.temperature)

    def least_sources(self) -> int:
        return 2

    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        losses = learner.losses(batch)
        classes = upload(learner.network.class_numbers(batch), batch.images.device)
        bottleneck = self.bottleneck(losses.features, classes, batch.labelled_by_source().labels)
        descend(learner.optimiser, losses.mixed.mean() + self.penalty * bottleneck)
        return losses

    def bottleneck(self, h: Tensor, classes: Tensor, sources: Tensor) -> Tensor:
        """The mean, over the rows whose class occurs twice, of −log P(a neighbour is foreign)."""
        itself = torch.eye(len(h), dtype=torch.bool, device=h.device)
        near = (h @ h.T / self.temperature).masked_fill(itself, -math.inf).log_softmax(dim=1)
        foreign = near.masked_fill(sources[:, None] == sources, -math.inf).logsumexp(dim=1)
        counted = (classes[:, None] == classes).sum(dim=1) > 1
        mean = (foreign * counted).sum() / counted.sum().clamp(min=1)
        return -self.temperature / _BASE_TEMPERATURE * mean
