"""What a fitted head leaves behind: the map from features to logits."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.adapters.adapter import class_means


def cosine_logits(rows: Tensor, prototypes: Tensor, scale: float) -> Tensor:
    return scale * F.linear(F.normalize(rows, dim=1), F.normalize(prototypes, dim=1))


@dataclass(frozen=True)
class Readout:
    prototypes: Tensor
    """[way, D], already projected."""
    projection: Tensor | None
    """[D, D]"""
    scale: float

    def logits(self, features: Tensor) -> Tensor:
        """[B, way], each row from that image's features alone."""
        return cosine_logits(self._project(features), self.prototypes, self.scale)

    def refitted(self, features: Tensor, labels: Tensor) -> "Readout":
        """The same projection, with the prototypes of these features."""
        means = class_means(features, labels.to(features.device), len(self.prototypes))
        return Readout(self._project(means), self.projection, self.scale)

    def to(self, device: torch.device | str) -> "Readout":
        projection = None if self.projection is None else self.projection.to(device)
        return Readout(self.prototypes.to(device), projection, self.scale)

    def _project(self, features: Tensor) -> Tensor:
        return features if self.projection is None else F.linear(features, self.projection)
