"""Sharpness-aware minimisation (Foret et al., 2020): the gradient at w + r·∇L/‖∇L‖, used at w."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import nn

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.objective import Losses


@dataclass(frozen=True)
class SAM(Algorithm):
    radius: float = 0.05

    needs: ClassVar = "classifier"

    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        network = learner.network
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        with network.rewinding():
            losses = learner.losses(batch)
        gradients = torch.autograd.grad(losses.mixed.mean(), weights, materialize_grads=True)
        with torch.no_grad():
            scale = self.radius / (nn.utils.get_total_norm(gradients) + 1e-12)
            before = [weight.clone() for weight in weights]
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.addcmul_(gradient, scale)

        learner.optimiser.zero_grad()
        with network.keeping_statistics():
            learner.losses(batch).mixed.mean().backward()
        with torch.no_grad():
            for weight, value in zip(weights, before, strict=True):
                weight.copy_(value)
        learner.optimiser.step()
        return losses
