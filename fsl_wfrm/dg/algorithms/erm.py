"""Empirical risk minimisation, with every source weighing the same."""

from dataclasses import dataclass
from typing import ClassVar

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, descend
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.objective import Losses


@dataclass(frozen=True)
class ERM(Algorithm):
    needs: ClassVar = "classifier"

    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        losses = learner.losses(batch)
        descend(learner.optimiser, losses.mixed.mean())
        return losses
