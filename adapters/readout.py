"""What a fitted head leaves behind: the map from features to logits."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor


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
        if self.projection is not None:
            features = F.linear(features, self.projection)
        return cosine_logits(features, self.prototypes, self.scale)
