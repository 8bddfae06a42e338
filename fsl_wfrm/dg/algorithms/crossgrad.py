"""CrossGrad (Shankar et al., 2018): a label and a domain network perturb each other's images."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, Setup, descend
from fsl_wfrm.dg.batches import Batch
from fsl_wfrm.dg.network import Network
from fsl_wfrm.dg.objective import Losses


@dataclass(frozen=True)
class CrossGrad(Algorithm):
    strength: float = 1.0
    clip: float = 0.1
    mix: float = 0.5
    """The perturbed images' weight in both losses."""

    shares: ClassVar = ("mix",)

    def start(self, setup: Setup) -> Learner:
        return _CrossGradLearner(self, setup)

    def least_sources(self) -> int:
        return 2


class _CrossGradLearner(Learner):
    def __init__(self, settings: CrossGrad, setup: Setup) -> None:
        super().__init__(setup)
        self.settings = settings
        self.judge = setup.new_network([len(setup.sources)])
        self.judge_optimiser = self.optimiser_of(self.judge)

    def step(self, batch: Batch, step: int) -> Losses:
        by_source, mix = batch.labelled_by_source(), self.settings.mix
        off_domain = batch.showing(self._ascend(self.judge, by_source))
        off_label = by_source.showing(self._ascend(self.network, batch))

        losses, moved = (self.objective(self.network, own) for own in (batch, off_domain))
        descend(self.optimiser, losses.mixed.lerp(moved.mixed, mix).mean())
        clean, perturbed = map(self.judge.plain_loss, (by_source, off_label))
        descend(self.judge_optimiser, clean.lerp(perturbed, mix))
        return losses

    def _ascend(self, network: Network, batch: Batch) -> Tensor:
        images, clip = batch.images.detach().requires_grad_(), self.settings.clip
        with network.keeping_statistics():
            (gradient,) = torch.autograd.grad(network.plain_loss(batch.showing(images)), images)
        return batch.images + self.settings.strength * gradient.clamp(-clip, clip)
