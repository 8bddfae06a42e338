"""Honest probabilities and "none of these", from predictions for images that were held out."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

# Chosen on the tuning sets of docs/trust.md.
_LOGIT_SHARE = 0.4
_BLUR = 0.1
_DOUBT = 0.25


class HeldOut(NamedTuple):
    """What models said of n images that they had not learned from."""

    logits: Tensor
    """[n, way], and minus infinity for a class that the model lacked."""
    nearness: Tensor
    """[n] cosines to the nearest class mean."""
    labels: Tensor


@dataclass(frozen=True)
class Calibration:
    temperature: Tensor
    means: Tensor
    """[way, D]: the direction of each class's mean embedding."""
    weights: Tensor
    """[2]: what the largest logit and the nearness each count for in an image's score."""
    scores: Tensor
    """[n]: those of the held-out images."""

    @classmethod
    def fit(cls, held_out: HeldOut, means: Tensor) -> Self:
        logits, nearness = held_out.logits.cpu(), held_out.nearness.cpu().double()
        signs = torch.stack([logits.amax(dim=1).double(), nearness], dim=1)
        shares = signs.new_tensor([_LOGIT_SHARE, 1 - _LOGIT_SHARE])
        weights = shares / signs.std(dim=0, correction=0).clamp(min=1e-3) / _BLUR
        temperature = torch.tensor(fit_temperature(logits, held_out.labels.cpu()))
        return cls(temperature, means.cpu().float(), weights.float(), (signs @ weights).float())

    def familiarity(self, logits: Tensor, embeddings: Tensor) -> Tensor:
        """[B]: the share of known images that score lower. `logits` are not yet calibrated."""
        score = self.weights[0] * logits.amax(dim=1)
        score = score + self.weights[1] * nearness(embeddings, self.means)
        # Soft steps, so that a few held-out images still give every share a threshold.
        return (score[:, None] - self.scores).sigmoid().mean(dim=1)

    def to(self, device: torch.device | str) -> Self:
        return type(self)(**{name: value.to(device) for name, value in vars(self).items()})


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The one of least cross-entropy, on labels that are each doubted a little.

    That is Platt's remedy for held-out images that are all right, which would drive it to zero.
    """
    from scipy.optimize import minimize_scalar  # Slow to import.

    present, doubt = logits.isfinite(), _DOUBT / (len(labels) + 2)
    # The cross-entropy is logsumexp less the targets' mean logit. Written so, it needs no further
    # copy of the logits, which are large when the classes are many.
    own, rivals = logits.gather(1, labels[:, None])[:, 0].double(), present.sum(dim=1) - 1
    others = (logits.where(present, 0).sum(dim=1) - own) / rivals.clamp(min=1)
    aim = float(own.lerp(others.where(rivals > 0, own), doubt).sum())

    def loss(log_temperature: float) -> float:
        temperature = math.exp(log_temperature)
        parts = ((part.double() / temperature).logsumexp(dim=1) for part in logits.split(256))
        return sum(float(part.sum()) for part in parts) - aim / temperature

    # The bounds keep the logits' differences far above rounding, so no label changes.
    spread = math.log(max(float(logits.numpy().std(where=present.numpy(), ddof=1)), 1e-3))
    return math.exp(minimize_scalar(loss, bounds=(spread - 7, spread + 3), method="bounded").x)


def class_directions(embeddings: Tensor, labels: Tensor, way: int) -> Tensor:
    """[way, D] of length 1, or zero for a class with no image."""
    sums = embeddings.new_zeros(way, embeddings.shape[1])
    return F.normalize(sums.index_add_(0, labels, F.normalize(embeddings)))


def nearness(embeddings: Tensor, means: Tensor) -> Tensor:
    return F.linear(F.normalize(embeddings), means).amax(dim=1)


def left_out_nearness(embeddings: Tensor, labels: Tensor, identities: Tensor) -> Tensor:
    """[n]: each image's nearness, with it and its copies taken out of its own class's mean."""
    unit, way = F.normalize(embeddings.double()), int(labels.max()) + 1
    sums = unit.new_zeros(way, unit.shape[1]).index_add_(0, labels, unit)
    _, group, sizes = (identities * way + labels).unique(return_inverse=True, return_counts=True)
    rest = F.normalize(sums[labels] - sizes[group, None] * unit, eps=1e-3)
    cosines = unit @ F.normalize(sums).T
    return cosines.scatter(1, labels[:, None], (unit * rest).sum(1, True)).amax(dim=1)
