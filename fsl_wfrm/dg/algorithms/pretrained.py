"""The extractor left as it is. Only the classifier learns, where one is needed."""

from dataclasses import dataclass
from typing import ClassVar

from fsl_wfrm.dg.algorithms.base import Learner
from fsl_wfrm.dg.algorithms.erm import ERM
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.objective import Losses


@dataclass(frozen=True)
class Pretrained(ERM):
    trains_extractor: ClassVar = False

    def start(self, learner: Learner) -> None:
        learner.network.extractor.requires_grad_(False)
        learner.optimiser.param_groups[0]["params"] = []

    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        learner.network.extractor.eval()
        return super().step(learner, batch, step)
