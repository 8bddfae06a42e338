"""Empirical risk minimisation, with every source weighing the same."""

from dataclasses import dataclass

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, Setup, descend
from fsl_wfrm.dg.batches import Batch
from fsl_wfrm.dg.objective import Losses


@dataclass(frozen=True)
class ERM(Algorithm):
    def start(self, setup: Setup) -> Learner:
        return ERMLearner(setup)


class ERMLearner(Learner):
    def step(self, batch: Batch, step: int) -> Losses:
        losses = self.objective(self.network, batch)
        descend(self.optimiser, losses.mixed.mean())
        return losses
