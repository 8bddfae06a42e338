"""DETA (Zhang et al., ICCV 2023): images and their regions weigh by how they agree with a class.

Shapes: B support images, R regions, of which row r is cut from image r mod B.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_wfrm.adapters.ett import seeded_linear
from fsl_wfrm.errors import require_between, require_integer
from fsl_wfrm.fewshot.methods.heads import HeadState
from fsl_wfrm.fewshot.methods.views import GEOMETRY, Views
from fsl_wfrm.model.readout import CosineReadout, Readout

_SIDES = (84 / 224, 128 / 224)
_CENTRAL = 0.8
_RELEVANCE_TEMPERATURE, _CONTRAST_TEMPERATURE = 0.5, 0.07
_HIDDEN, _PROJECTED = 512, 128


@dataclass(frozen=True)
class Regions(Views):
    """After `warm_up` steps without views, `count` squares of each image, enlarged to its size.

    A step draws one side for all the squares, and places that all the images share.
    """

    crop: float = 1.0
    clean_prototypes: bool = True
    count: int = 2
    warm_up: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("crop", self.crop, 1 - min(_SIDES), 1)
        require_integer("count", self.count, 1)
        require_integer("warm_up", self.warm_up, 0)

    def draw(self, steps: int, images: int, generator: torch.Generator) -> list[Tensor]:
        drawn = super().draw(steps, self.count * images, generator)
        for draws in drawn:
            draws[:, GEOMETRY] = draws[::images, GEOMETRY].repeat_interleave(images, dim=0)
            draws[:, GEOMETRY.start] = draws[0, GEOMETRY.start].item()
        return [draws[:0] if step < self.warm_up else draws for step, draws in enumerate(drawn)]

    def windows(self, draws: Tensor) -> tuple[Tensor, Tensor]:
        widths, places = draws[:, GEOMETRY].chunk(2, dim=1)
        small, large = _SIDES
        sides = torch.full_like(places, small).masked_fill(widths[:, :1] > 0, large)
        return sides, (_CENTRAL - sides) * places


@dataclass(frozen=True)
class DETA:
    """Cosine prototypes of weighted images. Without `weighted`, every weight stays at 1."""

    weighted: bool = True
    local_share: float = 0.1
    momentum: float = 0.7

    def __post_init__(self) -> None:
        require_between("local_share", self.local_share, 0)
        require_between("momentum", self.momentum, 0, 1)

    def start(self, support: Tensor, labels: Tensor, generator: torch.Generator) -> HeadState:
        return _DETAState(self, support.shape[1], labels, generator)


class _DETAState(HeadState):
    def __init__(
        self, settings: DETA, width: int, labels: Tensor, generator: torch.Generator
    ) -> None:
        super().__init__(labels)
        self.settings = settings
        self.projector = nn.Sequential(
            seeded_linear(width, _HIDDEN, generator),
            nn.ReLU(),
            seeded_linear(_HIDDEN, _PROJECTED, generator),
        )
        self.region_weights: Tensor | None = None
        self.image_weights: dict[int, Tensor] = {}
        """By step, since a step that runs out of memory is begun again."""

    def begin_step(self, step: int, views: Tensor | None) -> None:
        if views is None:
            self.region_weights = None
            return
        weights = relevance(views, self.labels)
        self.region_weights = weights if self.settings.weighted else torch.ones_like(weights)
        means = self.region_weights.view(-1, len(self.labels)).mean(dim=0)
        before = self.image_weights.get(step - 1, means)
        self.image_weights = {step - 1: before, step: means.lerp(before, self.settings.momentum)}

    def loss(self, features: Tensor, labels: Tensor, support: Tensor) -> Tensor:
        logits, weights = self.readout(support).logits(features), self.region_weights
        if weights is None:
            return F.cross_entropy(logits, labels)
        local = _local_loss(F.normalize(self.projector(features), dim=1), labels, weights)
        weighed = F.cross_entropy(weights[:, None] * logits, labels)
        return weighed + self.settings.local_share * local

    def readout(self, support: Tensor) -> Readout:
        if self.image_weights:
            support = support * self.image_weights[max(self.image_weights)][:, None]
        return CosineReadout(self.prototypes(support))


def relevance(regions: Tensor, image_labels: Tensor) -> Tensor:
    """[R] weights around 1: high near a class's other images, and low near other classes."""
    images = torch.arange(len(regions), device=regions.device) % len(image_labels)
    labels, units = image_labels[images], F.normalize(regions, dim=1)
    cosines, same_class = units @ units.T, labels[:, None] == labels

    def share_of_class(others: Tensor) -> Tensor:
        """The softmax, within each class, of a region's mean cosine to `others`."""
        strength = (_masked_mean(cosines, others) / _RELEVANCE_TEMPERATURE).exp()
        return strength / (same_class * strength).sum(dim=1)

    return share_of_class(same_class & (images[:, None] != images)) / share_of_class(~same_class)


def _local_loss(units: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """A supervised contrastive loss, in which a pair's logit shrinks with both its weights."""
    itself = torch.eye(len(units), dtype=torch.bool, device=units.device)
    logits = weights[:, None] * weights * (units @ units.T - 1) / _CONTRAST_TEMPERATURE
    surprise = logits.masked_fill(itself, -torch.inf).logsumexp(dim=1, keepdim=True) - logits
    return _masked_mean(surprise, (labels[:, None] == labels) & ~itself).mean()


def _masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Of each row's chosen entries, or 0 where it has none."""
    return (values * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)
