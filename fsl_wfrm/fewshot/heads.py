"""Heads: from features to a loss while fitting, and to logits afterwards."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_wfrm.adapters.adapter import class_means
from fsl_wfrm.adapters.readout import Readout, cosine_logits
from fsl_wfrm.risk import Perturbation, wfrm_loss


@dataclass(frozen=True)
class Prototypes:
    """`scale` times the cosine to each class's mean (Snell et al., 2017).

    With `projection`, features first pass through a learned matrix that starts as the identity.
    """

    scale: float = 10.0
    projection: bool = True

    def start(self, width: int, labels: Tensor, dtype: torch.dtype) -> "PrototypeState":
        return PrototypeState(self, width, labels, dtype)


class PrototypeState(nn.Module):
    """The head of one support set. Every method takes that set's [B, D] features."""

    def __init__(self, settings: Prototypes, width: int, labels: Tensor, dtype: torch.dtype):
        super().__init__()
        self.scale = settings.scale
        self.labels = labels
        self.way = int(labels.max()) + 1
        self.projection = None
        if settings.projection:
            self.projection = nn.Parameter(torch.eye(width, device=labels.device, dtype=dtype))

    def loss(self, features: Tensor, perturbation: Perturbation | None) -> Tensor:
        if perturbation is None:
            return self._own_loss(features)
        # ε follows the gradient by every path, prototypes included. The perturbed features are
        # then scored against the clean prototypes, which keep their gradient.
        return wfrm_loss(
            self._own_loss,
            features,
            perturbation=perturbation,
            perturbed_loss_fn=lambda perturbed: self._loss(perturbed, self._prototypes(features)),
        )

    @torch.no_grad()
    def readout(self, features: Tensor) -> Readout:
        projection = None if self.projection is None else self.projection.detach().clone()
        return Readout(self._prototypes(features), projection, self.scale)

    def _project(self, features: Tensor) -> Tensor:
        return features if self.projection is None else F.linear(features, self.projection)

    def _prototypes(self, features: Tensor) -> Tensor:
        return self._project(class_means(features, self.labels, self.way))

    def _loss(self, features: Tensor, prototypes: Tensor) -> Tensor:
        logits = cosine_logits(self._project(features), prototypes, self.scale)
        return F.cross_entropy(logits, self.labels)

    def _own_loss(self, features: Tensor) -> Tensor:
        return self._loss(features, self._prototypes(features))
