"""What a fitted head leaves behind: the map from features to logits."""

from abc import ABC, abstractmethod
from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def cosine_logits(rows: Tensor, prototypes: Tensor, scale: float) -> Tensor:
    return scale * F.linear(F.normalize(rows, dim=1), F.normalize(prototypes, dim=1))


class Readout(ABC):
    @abstractmethod
    def logits(self, features: Tensor) -> Tensor:
        """[B, way], each row from that image's features alone."""

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device | str) -> Self:
        """A copy, whose tensors and modules are on `device` and belong to no graph."""
        moved = copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                vars(moved)[name] = value.detach().to(device, copy=True)
            elif isinstance(value, nn.Module):
                vars(moved)[name] = deepcopy(value).to(device).eval().requires_grad_(False)
        return moved


@dataclass(frozen=True)
class CosineReadout(Readout):
    prototypes: Tensor
    """[way, D], already projected."""
    projection: Tensor | None = None
    """[D, D]"""
    scale: float = 10.0

    def logits(self, features: Tensor) -> Tensor:
        projected = features if self.projection is None else F.linear(features, self.projection)
        return cosine_logits(projected, self.prototypes, self.scale)


@dataclass(frozen=True)
class LinearReadout(Readout):
    weight: Tensor
    """[way, D]"""
    bias: Tensor | None = None

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


@dataclass(frozen=True)
class CacheReadout(Readout):
    """Linear logits, and the votes of the keys by their nearness. Features have length 1."""

    weight: Tensor
    """[way, D]"""
    keys: Tensor
    """[N, D]"""
    votes: Tensor
    """[N, way]"""
    sharpness: Tensor

    def logits(self, features: Tensor) -> Tensor:
        nearness = (self.sharpness * (F.linear(features, self.keys) - 1)).exp()
        return F.linear(features, self.weight) + nearness @ self.votes
