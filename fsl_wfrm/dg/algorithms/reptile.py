"""Reptile (Nichol et al., 2018), as DomainBed's Fish: a step on each source, and part way back."""

from dataclasses import dataclass
from typing import ClassVar

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, descend
from fsl_wfrm.dg.algorithms.search import Space, one_of
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.objective import Losses


@dataclass(frozen=True)
class Reptile(Algorithm):
    outer_step: float = 0.5

    needs: ClassVar = "classifier"
    space: ClassVar[Space] = {"outer_step": one_of(0.05, 0.1, 0.5)}
    shares: ClassVar = ("outer_step",)

    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        state = [t for t in learner.network.state_dict().values() if t.is_floating_point()]
        before, seen = [tensor.clone() for tensor in state], []
        for source in batch.sources:
            seen.append(learner.losses(batch.only([source])))
            descend(learner.optimiser, seen[-1].mixed.mean())
        for tensor, start in zip(state, before, strict=True):
            tensor.copy_(start.lerp(tensor, self.outer_step))
        return Losses.joined(seen)
