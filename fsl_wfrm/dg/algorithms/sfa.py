"""Stochastic feature augmentation (Li et al., 2021): the classifier sees a⊙h + b + ξ.

a ~ N(1, σ₁²) and b ~ N(0, σ₂²). ξ, which makes it SFA-A, has the covariance of the class's recent
features. A random combination of their deviations has exactly that, so no matrix is factorised.

The scales are untuned guesses. The noise comes before any perturbation.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, descend
from fsl_wfrm.dg.algorithms.search import Space, power
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.objective import Losses
from fsl_wfrm.errors import require_integer
from fsl_wfrm.runtime.devices import upload


@dataclass(frozen=True)
class SFA(Algorithm):
    scale_noise: float = 0.1
    shift_noise: float = 0.1
    class_noise: float = 0.5
    """Multiplies ξ."""
    window: int = 1024
    """How many of the latest features, of all classes, give the covariances."""

    needs: ClassVar = "classifier"
    space: ClassVar[Space] = {
        name: power(10, -2, 0) for name in ("scale_noise", "shift_noise", "class_noise")
    }
    recipe_options: ClassVar = {"frozen": {"shift_noise": 0.005}}  # Its features have length 1.

    def __post_init__(self) -> None:
        require_integer("The option window", self.window, 1)

    def start(self, learner: Learner) -> None:
        learner.register_buffer("recent", torch.zeros(self.window, learner.network.width))
        learner.register_buffer("recent_classes", torch.full((self.window,), -1))

    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        classes = upload(learner.network.class_numbers(batch), batch.images.device)
        spread = class_deviations(classes, learner.recent, learner.recent_classes)
        scale = 1 + self.scale_noise * torch.randn_like(spread)
        shift = self.shift_noise * torch.randn_like(spread) + self.class_noise * spread
        losses = learner.losses(batch, lambda h: scale * h + shift)
        descend(learner.optimiser, losses.mixed.mean())
        learner.recent = torch.cat([learner.recent, losses.features.detach()])[-self.window :]
        learner.recent_classes = torch.cat([learner.recent_classes, classes])[-self.window :]
        return losses


def class_deviations(classes: Tensor, recent: Tensor, recent_classes: Tensor) -> Tensor:
    """For each of `classes`, a draw from N(0, the covariance of its rows in `recent`)."""
    mates = (classes[:, None] == recent_classes).to(recent.dtype)
    counts, draws = mates.sum(dim=1, keepdim=True), torch.randn_like(mates) * mates
    # Weights that sum to 0 cancel the class's mean.
    weights = draws - mates * draws.sum(dim=1, keepdim=True) / counts.clamp(min=1)
    return weights @ recent / (counts - 1).clamp(min=1).sqrt()
