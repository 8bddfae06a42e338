"""The extractor left as it is. Only the classifier learns, where one is needed."""

from dataclasses import dataclass

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, Setup
from fsl_wfrm.dg.algorithms.erm import ERMLearner
from fsl_wfrm.dg.batches import Batch
from fsl_wfrm.dg.objective import Losses


@dataclass(frozen=True)
class Pretrained(Algorithm):
    def start(self, setup: Setup) -> Learner:
        setup.network.extractor.requires_grad_(False)
        return _HeadsOnly(setup)


class _HeadsOnly(ERMLearner):
    def step(self, batch: Batch, step: int) -> Losses:
        self.network.extractor.eval()
        return super().step(batch, step)
