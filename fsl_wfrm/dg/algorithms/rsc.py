"""Representation self-challenging (Huang et al., 2020): hide the features most relied on.

As in DomainBed, the coordinates that raise the true logit most are zeroed, in those images whose
true class suffers most. The mask comes before any perturbation.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, descend
from fsl_wfrm.dg.algorithms.search import Space, uniform
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.objective import Losses


@dataclass(frozen=True)
class RSC(Algorithm):
    feature_share: float = 1 / 3
    batch_share: float = 1 / 3

    needs: ClassVar = "classifier"
    space: ClassVar[Space] = {"feature_share": uniform(0, 0.5), "batch_share": uniform(0, 0.5)}
    shares: ClassVar = ("feature_share", "batch_share")

    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        losses = learner.losses(batch, lambda h: h * self.kept(learner, h, batch))
        descend(learner.optimiser, losses.mixed.mean())
        return losses

    @torch.no_grad()
    def kept(self, learner: Learner, features: Tensor, batch: Batch) -> Tensor:
        """[B, width]: false for the coordinates that are hidden."""
        heads = map(learner.network.head, batch.sources)
        parts = map(
            self._challenge, heads, *(t.split(batch.sizes) for t in (features, batch.labels))
        )
        masks, falls = map(torch.cat, zip(*parts, strict=True))
        return masks | (falls < _quantile(falls, 1 - self.batch_share))[:, None]

    def _challenge(self, head: nn.Linear, h: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's mask, and how far it lowers the true class's probability."""
        slopes = head.weight[labels]  # The gradient of the true class's logit.
        mask = slopes < _quantile(slopes, 1 - self.feature_share)
        falls = head(h).softmax(dim=1) - head(h * mask).softmax(dim=1)
        return mask, falls.gather(1, labels[:, None])[:, 0]


def _quantile(values: Tensor, share: float) -> Tensor:
    """Along the last dimension, which is kept. torch's own makes float64 tensors on the device."""
    ordered, last = values.sort().values, values.shape[-1] - 1
    below = int(rank := share * last)
    return ordered[..., below, None].lerp(ordered[..., min(below + 1, last), None], rank - below)
