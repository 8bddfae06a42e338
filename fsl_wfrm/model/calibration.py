"""Honest probabilities and "none of these", from predictions for images that were held out.

docs/fit.md explains each step. A model's `features` begin with its embedding.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.model.estimate import Estimate
from fsl_wfrm.model.ridge import Ridge

# Chosen on the tuning sets of docs/results.md.
_SHARES = (0.2, 0.0, 1.0, 1.0)
"""Of each of the `signs`. Files before version 6 weigh the plain nearness, and not the last two."""
_LEAST_NEARNESS = 0.01
_PENALTY = 0.3
_BLUR = 0.05
_QUANTILES = 1000
_DOUBT = 0.25
_USUAL_SHARE = 0.05


class HeldOut(NamedTuple):
    """What models said of n images, when they had learned from no image of the same group."""

    logits: Tensor
    """[n, way], and minus infinity for a class that the model lacked."""
    nearness: Tensor
    contrast: Tensor
    labels: Tensor
    groups: Tensor

    def hits(self) -> Tensor:
        return self.logits.argmax(dim=1) == self.labels

    def estimate(self) -> Estimate:
        return Estimate.of(self.hits(), self.groups, held_out=True)


class Outline:
    """Where a model's own images lie among its features, and where the made-up probes do.

    `widths` are those of the first few parts of the features, which each have length 1.
    """

    def __init__(
        self, features: Tensor, probes: Tensor, widths: Sequence[int], labels: Tensor
    ) -> None:
        self._unit, self._labels = F.normalize(features[:, : widths[0]].double()), labels
        sums = self._unit.new_zeros(int(labels.max()) + 1, widths[0])
        self._sums = sums.index_add_(0, labels, self._unit)
        self.means = F.normalize(self._sums).float()

        both = torch.cat([features[:, : sum(widths)], probes[:, : sum(widths)]])
        both = F.normalize(both.double())
        variances = torch.stack([part.var(dim=0).sum() for part in both.split(list(widths), 1)])
        scales = (len(widths) * variances.clamp(min=1e-6)).rsqrt()
        is_own = (torch.arange(len(both)) < len(features)).double()[:, None]
        scales = scales.repeat_interleave(torch.tensor(widths))
        self._ridge = Ridge(both, torch.arange(len(both)), scales, is_own, _PENALTY)
        self.direction, self.offset = self._ridge.weight[0].float(), float(self._ridge.bias)
        self.probes = probes

    def of(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The nearness and the contrast of new images."""
        return _nearness(features, self.means), _contrast(features, self.direction) + self.offset

    def held_out(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Those of its own images, each with its whole group left out."""
        groups = groups.unique(return_inverse=True)[1]
        cosines = self._unit @ F.normalize(self._sums).T
        for rows in groups.argsort().split(groups.bincount().tolist()):
            classes, own = self._labels[rows].unique(return_inverse=True)
            rest = self._sums[classes].index_add_(0, own, self._unit[rows], alpha=-1)
            cosines[rows[:, None], classes] = self._unit[rows] @ F.normalize(rest, eps=1e-3).T
        probes = len(groups) + torch.arange(len(self.probes))
        contrast = self._ridge.held_out(torch.cat([groups, probes]))[: len(groups), 0]
        return cosines.amax(dim=1).float(), contrast.float()

    def held_out_probes(self) -> tuple[Tensor, Tensor]:
        """Those of the probes, each left out in turn."""
        count = len(self._labels)
        contrast = self._ridge.held_out(torch.arange(count + len(self.probes)))[count:, 0]
        return _nearness(self.probes, self.means), contrast.float()


@dataclass(frozen=True)
class Calibration:
    temperature: Tensor
    means: Tensor
    """[way, D]: the direction of each class's mean embedding."""
    direction: Tensor
    """From the probes to the model's own images, in the first columns of the features."""
    weights: Tensor
    """[4]: what each of the `signs` counts for in an image's score."""
    scores: Tensor
    """Evenly spaced quantiles of the scores of known images."""

    @classmethod
    def fit(cls, held_out: HeldOut, outline: Outline) -> Self:
        logits, nearness, contrast, labels, groups = held_out
        known = signs(logits, nearness, contrast - outline.offset).double().numpy()
        _, members, sizes = np.unique(groups.numpy(), return_inverse=True, return_counts=True)
        shares = 1 / (sizes[members] * len(sizes))  # Each group counts once.
        spreads = np.sqrt(shares @ (known - shares @ known) ** 2).clip(min=1e-3)
        weights = np.array(_SHARES) / spreads / _BLUR
        scores = _quantiles(known @ weights, shares, len(sizes))
        temperature = fit_temperature(logits, labels, torch.from_numpy(shares * len(sizes)))
        return cls(
            torch.tensor(temperature),
            outline.means,
            outline.direction,
            torch.from_numpy(weights).float(),
            torch.from_numpy(scores).float(),
        )

    def familiarity(self, logits: Tensor, features: Tensor) -> Tensor:
        """[B]: the share of known images that score lower. `logits` are not yet calibrated."""
        own = signs(logits, _nearness(features, self.means), _contrast(features, self.direction))
        return self._rank(own)

    def is_weak(self, outline: Outline, probe_logits: Tensor) -> bool:
        """Whether a probe would pass for a known image, and so other foreign images may too."""
        nearness, contrast = outline.held_out_probes()
        ranks = self._rank(signs(probe_logits, nearness, contrast - outline.offset))
        return bool((ranks >= _USUAL_SHARE).any())

    def _rank(self, own: Tensor) -> Tensor:
        score = (own * self.weights).sum(dim=1)
        return (score[:, None] - self.scores).sigmoid().mean(dim=1)

    def to(self, device: torch.device | str) -> Self:
        return type(self)(**{name: value.to(device) for name, value in vars(self).items()})


def signs(logits: Tensor, nearness: Tensor, contrast: Tensor) -> Tensor:
    """[B, 4] numbers that are each higher for a known image."""
    # In the logarithm, a known image's low nearness stays far above a foreign one's, near 0.
    logarithm = nearness.clamp(min=_LEAST_NEARNESS).log()
    return torch.stack([logits.amax(dim=1), nearness, logarithm, contrast], dim=1)


def _nearness(features: Tensor, means: Tensor) -> Tensor:
    """The cosine of an embedding to the nearest class mean."""
    return F.linear(F.normalize(features[:, : means.shape[1]]), means).amax(dim=1)


def _contrast(features: Tensor, direction: Tensor) -> Tensor:
    return (F.normalize(features[:, : len(direction)]) * direction).sum(dim=1)


def _quantiles(scores: np.ndarray, shares: np.ndarray, groups: int) -> np.ndarray:
    """Of the score of a further known image, from those of so many `groups`.

    Few groups say little about a tail, so Student's predictive distribution stands in for it. The
    scores' own quantiles take over as more of them lie further out.
    """
    from scipy.special import stdtrit  # Slow to import.

    levels, freedom = (np.arange(_QUANTILES) + 0.5) / _QUANTILES, max(1, groups - 1)
    mean = shares @ scores
    spread = math.sqrt(shares @ (scores - mean) ** 2 * (groups + 1) / freedom)
    student = mean + spread * stdtrit(freedom, levels)
    order = scores.argsort()
    places = ((shares[order].cumsum() - shares[order] / 2) * groups + 0.5) / (groups + 1)
    beyond = np.maximum(groups * np.minimum(levels, 1 - levels) - 1, 0)
    trust = beyond / (beyond + 2)
    return np.asarray(trust * np.interp(levels, places, scores[order]) + (1 - trust) * student)


def fit_temperature(logits: Tensor, labels: Tensor, weights: Tensor) -> float:
    """The one of least cross-entropy, on labels that are each doubted a little.

    That is Platt's remedy for held-out images that are all right, which would drive it to zero.
    """
    from scipy.optimize import minimize_scalar  # Slow to import.

    present, doubt = logits.isfinite(), _DOUBT / (float(weights.sum()) + 2)
    # The cross-entropy is logsumexp less the targets' mean logit. Written so, it needs no further
    # copy of the logits, which are large when the classes are many.
    own, rivals = logits.gather(1, labels[:, None])[:, 0].double(), present.sum(dim=1) - 1
    others = (logits.where(present, 0).sum(dim=1) - own) / rivals.clamp(min=1)
    aim = float(own.lerp(others.where(rivals > 0, own), doubt) @ weights)

    def loss(log_temperature: float) -> float:
        temperature = math.exp(log_temperature)
        parts = [(part.double() / temperature).logsumexp(dim=1) for part in logits.split(256)]
        return float(torch.cat(parts) @ weights) - aim / temperature

    # The bounds keep the logits' differences far above rounding, so no label changes.
    spread = math.log(max(float(logits.numpy().std(where=present.numpy(), ddof=1)), 1e-3))
    return math.exp(minimize_scalar(loss, bounds=(spread - 7, spread + 3), method="bounded").x)
