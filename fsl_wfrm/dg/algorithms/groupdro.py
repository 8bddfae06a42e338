"""GroupDRO (Sagawa et al., 2019): sources that keep a high loss come to weigh more.

Each step multiplies a source's weight by exp(`step_size` × its loss), and normalises the weights.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, descend
from fsl_wfrm.dg.algorithms.search import Space, power
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.objective import Losses


@dataclass(frozen=True)
class GroupDRO(Algorithm):
    step_size: float = 0.01

    needs: ClassVar = "classifier"
    space: ClassVar[Space] = {"step_size": power(10, -3, -1)}

    def least_sources(self) -> int:
        return 2

    def start(self, learner: Learner) -> None:
        learner.register_buffer("log_weights", torch.zeros(len(learner.sources)))

    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        losses = learner.losses(batch)
        raised = learner.log_weights + self.step_size * losses.mixed.detach()
        learner.log_weights = raised.log_softmax(dim=0)
        descend(learner.optimiser, learner.log_weights.exp() @ losses.mixed)
        return losses
