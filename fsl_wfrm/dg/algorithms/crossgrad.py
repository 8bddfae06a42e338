"""CrossGrad (Shankar et al., 2018): a label and a domain network perturb each other's images.

Each also trains on images that are moved along the other's clipped gradient. The step is on
normalised pixels, as in Dassl.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, descend
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.network import Network
from fsl_wfrm.dg.network.objective import Losses


@dataclass(frozen=True)
class CrossGrad(Algorithm):
    strength: float = 1.0
    clip: float = 0.1
    mix: float = 0.5
    """The perturbed images' weight in both losses."""

    needs: ClassVar = "pixels"
    shares: ClassVar = ("mix",)

    def least_sources(self) -> int:
        return 2

    def start(self, learner: Learner) -> None:
        learner.judge = learner.new_network([len(learner.sources)])
        learner.judge_optimiser = learner.optimiser_of(learner.judge)

    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        by_source, mix = batch.labelled_by_source(), self.mix
        off_domain = batch.showing(self._ascend(learner.judge, by_source))
        off_label = by_source.showing(self._ascend(learner.network, batch))

        losses, moved = (learner.losses(own) for own in (batch, off_domain))
        descend(learner.optimiser, losses.mixed.lerp(moved.mixed, mix).mean())
        clean, perturbed = map(learner.judge.plain_loss, (by_source, off_label))
        descend(learner.judge_optimiser, clean.lerp(perturbed, mix))
        return losses

    def _ascend(self, network: Network, batch: Batch) -> Tensor:
        images, clip = batch.images.detach().requires_grad_(), self.clip
        with network.keeping_statistics():
            (gradient,) = torch.autograd.grad(network.plain_loss(batch.showing(images)), images)
        # The step is on normalised pixels z, as in Dassl. Ours are σ·z + μ, so σ turns their
        # gradient into z's, and a step in z into theirs.
        unit = network.extractor.get_buffer("std")
        return batch.images + self.strength * unit * (unit * gradient).clamp(-clip, clip)
