"""Heads: from features to a loss while fitting, and to logits afterwards."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_wfrm.adapters.adapter import class_means
from fsl_wfrm.model.readout import CosineReadout, LinearReadout, Readout, cosine_logits


class HeadState(nn.Module, ABC):
    """The head of one support set. `support` is always that whole set's current [B, D] features."""

    def __init__(self, labels: Tensor) -> None:
        super().__init__()
        self.labels, self.way = labels, int(labels.max()) + 1

    def begin_step(self, step: int, views: Tensor | None) -> None:
        """Called before a step's losses, with the detached features of any separate views."""

    def loss(self, features: Tensor, labels: Tensor, support: Tensor) -> Tensor:
        """The scalar loss of `features`: the support's own, or perturbed or augmented ones."""
        return F.cross_entropy(self.readout(support).logits(features), labels)

    @abstractmethod
    def readout(self, support: Tensor) -> Readout:
        """The classifier as it stands."""

    def prototypes(self, support: Tensor) -> Tensor:
        """[way, D]: each class's mean."""
        return class_means(support, self.labels, self.way)


class Head(Protocol):
    """A head's settings, as a frozen dataclass."""

    def start(self, support: Tensor, labels: Tensor, generator: torch.Generator) -> HeadState:
        """Fresh state. The loop moves it to the features' device and precision."""


@dataclass(frozen=True)
class Prototypes:
    """`scale` times the cosine to each class's mean.

    With `projection`, features first pass through a learned matrix that starts as the identity.
    """

    scale: float = 10.0
    projection: bool = True

    def start(self, support: Tensor, labels: Tensor, generator: torch.Generator) -> HeadState:
        return _PrototypeState(self, support, labels)


class _PrototypeState(HeadState):
    def __init__(self, settings: Prototypes, support: Tensor, labels: Tensor) -> None:
        super().__init__(labels)
        self.scale = settings.scale
        self.projection = None
        if settings.projection:
            self.projection = nn.Parameter(torch.eye(support.shape[1], device=support.device))

    def readout(self, support: Tensor) -> Readout:
        means = self.prototypes(support)
        projected = means if self.projection is None else F.linear(means, self.projection)
        return CosineReadout(projected, self.projection, self.scale)


@dataclass(frozen=True)
class EuclideanPrototypes:
    """The original ProtoNet's negative squared distances (Snell et al., 2017), times `scale`."""

    scale: float = 1.0

    def start(self, support: Tensor, labels: Tensor, generator: torch.Generator) -> HeadState:
        return _EuclideanState(self.scale, labels)


class _EuclideanState(HeadState):
    def __init__(self, scale: float, labels: Tensor) -> None:
        super().__init__(labels)
        self.scale = scale

    def readout(self, support: Tensor) -> Readout:
        # Terms that are the same for every class leave the softmax alone, and the rest is linear.
        # Centring keeps it from being a small difference between large numbers.
        means = self.prototypes(support)
        centre = means.mean(dim=0)
        weight = self.scale * (means - centre)
        return LinearReadout(2 * weight, -(weight * (means + centre)).sum(dim=1))


@dataclass(frozen=True)
class Linear:
    """A linear classifier under cross-entropy, which starts with the cosine prototypes' choices.

    Features are divided by their mean length at the start, so that a rate suits any backbone.
    """

    scale: float = 10.0

    def start(self, support: Tensor, labels: Tensor, generator: torch.Generator) -> HeadState:
        return _LinearState(self.scale, support, labels)


class _LinearState(HeadState):
    gain: Tensor

    def __init__(self, scale: float, support: Tensor, labels: Tensor) -> None:
        super().__init__(labels)
        self.register_buffer("gain", scale / support.norm(dim=1).mean())
        self.weight = nn.Parameter(F.normalize(self.prototypes(support), dim=1))
        self.bias = nn.Parameter(support.new_zeros(self.way))

    def readout(self, support: Tensor) -> Readout:
        return LinearReadout(self.gain * self.weight, self.bias)


@dataclass(frozen=True)
class ProxyAnchor:
    """The proxy-anchor loss (Kim et al., CVPR 2020), with one learned anchor a class.

    The anchors serve training alone. Predictions come from cosine prototypes.
    """

    margin: float = 0.1
    sharpness: float = 32.0
    unit_features: bool = False
    """Scale features to length 1 before averaging them into prototypes."""

    def start(self, support: Tensor, labels: Tensor, generator: torch.Generator) -> HeadState:
        return _ProxyAnchorState(self, support.shape[1], labels, generator)


class _ProxyAnchorState(HeadState):
    def __init__(
        self, settings: ProxyAnchor, width: int, labels: Tensor, generator: torch.Generator
    ) -> None:
        super().__init__(labels)
        self.settings = settings
        self.anchors = nn.Parameter(torch.empty(self.way, width))
        nn.init.kaiming_normal_(self.anchors, mode="fan_out", generator=generator)

    def loss(self, features: Tensor, labels: Tensor, support: Tensor) -> Tensor:
        margin, sharpness = self.settings.margin, self.settings.sharpness
        cosines = cosine_logits(features, self.anchors, 1.0)
        own = labels[:, None] == torch.arange(self.way, device=labels.device)
        pulls = (sharpness * (margin - cosines)).masked_fill(~own, -torch.inf)
        pushes = (sharpness * (margin + cosines)).masked_fill(own, -torch.inf)
        # A row of zeros is the 1 in log(1 + Σ exp).
        terms = F.pad(torch.stack([pulls, pushes]), (0, 0, 1, 0)).logsumexp(dim=1)
        return terms.sum(dim=0).mean()

    def readout(self, support: Tensor) -> Readout:
        units = F.normalize(support, dim=1) if self.settings.unit_features else support
        return CosineReadout(self.prototypes(units))
