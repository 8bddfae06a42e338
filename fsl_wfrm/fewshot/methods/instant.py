"""A classifier in closed form, on several depths of the frozen backbone.

docs/methods.md explains each step, and docs/results.md has the tuning behind the constants.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.backbones.taps import Tap
from fsl_wfrm.errors import DivergenceError, InputError, require_between, require_positive
from fsl_wfrm.model.readout import LinearReadout
from fsl_wfrm.model.ridge import BLOCK, Ridge, likeliest_shares, mean_of

_TAPS = (("token", 1 / 3), ("mean", 1 / 2), ("layout", 2 / 3), ("layout", 1))
"""Beside the model's own feature: each tap's kind, and how far through the backbone it lies."""
POOLED_TAPS = 3
"""How many of the first taps are narrow, and say nothing of where things lie."""
# The evidence costs the cube of the images, and a few hundred are plenty for five numbers.
_EVIDENCE_IMAGES = 500
_EVIDENCE_CLASSES = 50
_LEAST_VARIANCE = 1e-5  # Keeps rounding errors between identical images from being fitted.


def instant_taps(depth: int) -> tuple[Tap, ...]:
    """For a backbone of so many blocks or stages."""
    inner = [Tap(kind, max(1, round(share * depth))) for kind, share in _TAPS if depth]
    return Tap("feature"), *inner


@dataclass(frozen=True)
class Instant:
    """Ridge regression of one-hot labels on the taps, weighed by a prior and by their evidence.

    It takes a head's place in a method that has no adapter and no steps.
    """

    familiar: tuple[float, ...] = (0.92, 0.005, 0.005, 0.01, 0.06)
    """Each tap's prior share in a domain that the backbone knows."""
    unfamiliar: tuple[float, ...] = (0.25, 0.05, 0.3, 0.38, 0.02)
    familiar_ridge: float = 1.2
    unfamiliar_ridge: float = 0.04
    crowded_at: float = 0.65
    """The crowding at which a domain counts as half unfamiliar."""
    steepness: float = 12.0
    prior_strength: float = 10.0
    rebalance: float = 0.75
    """How much of the shrinkage of small classes is undone."""
    scale: float = 12.0

    def __post_init__(self) -> None:
        for name in ("familiar", "unfamiliar"):
            if len(getattr(self, name)) != 1 + len(_TAPS):
                raise InputError(f"{name} needs a share for each of the {1 + len(_TAPS)} taps.")
            for share in getattr(self, name):
                require_positive(f"Each share in {name}", share)
        for name in ("familiar_ridge", "unfamiliar_ridge", "prior_strength", "scale"):
            require_positive(name, getattr(self, name))
        require_between("crowded_at", self.crowded_at, -1, 1)
        require_between("steepness", self.steepness, 0)
        require_between("rebalance", self.rebalance, 0)

    def prior(self, crowding: float, images: int) -> tuple[Tensor, float]:
        """The taps' shares and the ridge, before any evidence. One shot gives none."""
        novelty = (1 + math.tanh(self.steepness * (crowding - self.crowded_at) / 2)) / 2
        ends = torch.tensor([self.familiar, self.unfamiliar], dtype=torch.float64)
        # Where class means are already good, more images would otherwise let the fit chase noise.
        familiar = self.familiar_ridge * math.sqrt(1 + images / 50)
        ridge = familiar + novelty * (self.unfamiliar_ridge - familiar)
        return ends[0].lerp(ends[1], novelty), ridge

    def fit(
        self,
        features: Tensor,
        widths: Sequence[int],
        labels: Tensor,
        groups: Tensor | None = None,
        identities: Tensor | None = None,
    ) -> "Solution":
        """From [B, Σ widths] taps. The work is done on the CPU, in the features' precision.

        Images with equal `groups` show one object. Those with equal `identities` are the very same
        image, which counts once in a class.
        """
        features, labels = features.cpu(), labels.cpu()
        identities = torch.arange(len(labels)) if identities is None else identities
        groups = identities if groups is None else groups
        rows, objects = distinct_rows(labels, identities), distinct_rows(labels, groups)
        targets = F.one_hot(labels[rows]).to(features.dtype)

        variances, between = _variances(features, objects, widths, labels[objects])
        if not variances.isfinite().all():
            raise DivergenceError("The features are not finite. Check the backbone's weights.")
        units = variances.clamp(min=_LEAST_VARIANCE)
        crowding = _crowding(features[objects, : widths[0]], labels[objects])
        prior, ridge = self.prior(crowding, len(objects))
        shares, shrinkage, noise = prior[: len(widths)], 0.0, ridge
        # Near-copies would pass for proof that a tap knows the classes, so each object counts once.
        if len(objects) > targets.shape[1] > 1:
            sample = objects[_evidence_sample(labels[objects])]
            kernels = _kernels(features[sample], widths) / units[:, None, None]
            truth = F.one_hot(labels[sample].unique(return_inverse=True)[1]).double()
            shares = likeliest_shares(kernels, shares, self.prior_strength, ridge, truth)
            # Ridge regression shrinks the scores of a class of k images by about k / (k + τ),
            # where τ is the ratio of the noise to the variance between classes.
            total, signal = (float(shares @ (part / units)) for part in (variances, between))
            signal = max(signal, 1e-3)
            noise += max(total - signal, 0)
            shrinkage = self.rebalance * noise / signal

        scales = (shares / units).sqrt().to(features.dtype).repeat_interleave(torch.tensor(widths))
        members = _pairs(labels[rows], groups[rows])
        # Images of one object share a part of their noise, which more of them cannot average out.
        common = max(0, 1 - (_within_objects(features, rows, members, scales) + ridge) / noise)
        worths = 1 / (1 + common * (members.bincount()[members] - 1).to(features.dtype))
        counts = worths @ targets
        gains = self.scale * (1 + shrinkage / counts) / (1 + shrinkage / counts.mean())
        regression = Ridge(features, rows, scales, targets, ridge)
        own = rows, labels[rows], groups[rows], worths
        return Solution(regression, *own, shares, scales, shrinkage, gains, crowding)


@dataclass(frozen=True)
class Solution:
    """`Instant` on one support set, which has N different images."""

    regression: Ridge
    rows: Tensor
    """[N]: those images."""
    labels: Tensor
    groups: Tensor
    worths: Tensor
    """[N]: what each counts for in its class: 1, or less if its object has other images."""
    shares: Tensor
    """The weight of each tap's kernel, once that has a variance of 1."""
    scales: Tensor
    """[Σ widths]: the factor of each column."""
    shrinkage: float
    gains: Tensor
    """[way]: the factor of each class's scores."""
    crowding: float
    """Near 0 in a domain that the backbone knows, and near 1 in one that it does not."""

    def readout(self) -> LinearReadout:
        gains, regression = self.gains, self.regression
        return LinearReadout(gains[:, None] * regression.weight, gains * regression.bias)

    def held_out(self) -> tuple[Tensor, Tensor]:
        """The rows whose class has another group, and their [rows, way] logits without their own.

        A class that the group's leaving empties has the logit −∞. The shares and the ridge stay as
        the whole support set gave them.
        """
        groups = self.groups.unique(return_inverse=True)[1]
        holds = self.gains.new_zeros(int(groups.max()) + 1, len(self.gains))
        holds.index_put_((groups, self.labels), self.worths, accumulate=True)
        whole = holds.sum(dim=0)
        left = whole - holds[groups]
        scored = left.gather(1, self.labels[:, None])[:, 0] > 0
        if not scored.any():
            return self.rows[:0], left[:0]
        # A class that is one object short would otherwise lose for that reason alone.
        gains = self.gains * (1 + self.shrinkage / left) / (1 + self.shrinkage / whole)
        logits = self.regression.held_out(groups).mul_(gains)
        return self.rows[scored], logits.masked_fill_(left == 0, -math.inf)[scored]


def distinct_rows(labels: Tensor, identities: Tensor) -> Tensor:
    """The first row of each different image, or of each group, in each class."""
    pairs, rows = _pairs(labels, identities), torch.arange(len(labels))
    first = rows.new_zeros(int(pairs.max()) + 1)
    return first.scatter_reduce_(0, pairs, rows, "amin", include_self=False).sort().values


def require_room_to_solve(images: int, way: int, columns: int, spare: int) -> None:
    """Ask before encoding, and not after it."""
    side, block = min(images, columns), min(images, BLOCK)
    needed = 4 * ((images + 2 * way + 4 * block) * columns + side**2 + 8 * images * way)
    if needed > spare:
        raise InputError(
            f"The frozen features of {images} support images in {way} classes need "
            f"{(needed - spare) / 1e9:.2f}GB more memory than is spare. Free some, raise "
            "--max-memory, or use fewer images."
        )


def _pairs(labels: Tensor, groups: Tensor) -> Tensor:
    """Numbers from 0, equal for rows that share both."""
    pairs: Tensor = (labels * (int(groups.max()) + 1) + groups).unique(return_inverse=True)[1]
    return pairs


def _within_objects(features: Tensor, rows: Tensor, members: Tensor, scales: Tensor) -> float:
    """The variance among the scaled features of one object's images, from a sample of pairs."""
    order = members.argsort(stable=True)
    same = (members[order].diff() == 0).nonzero()[:BLOCK, 0]
    differences = features[rows[order[same]]].sub_(features[rows[order[same + 1]]]).mul_(scales)
    return float(differences.square_().sum()) / max(1, 2 * len(same))


def _crowding(features: Tensor, labels: Tensor) -> float:
    """The mean correlation between the features of images of different classes.

    A backbone spreads out the images of a domain that it knows, and gives nearly the same feature
    to all those of one that it does not. Cosines would be high after any ReLU.
    """
    unit = F.normalize(features - features.mean(dim=1, keepdim=True), dim=1)
    counts = labels.bincount()
    means = unit.new_zeros(len(counts), unit.shape[1]).index_add_(0, labels, unit) / counts[:, None]
    pairs = max(1, len(counts) * (len(counts) - 1))
    return float(means.sum(dim=0).square().sum() - means.square().sum()) / pairs


def _variances(
    features: Tensor, rows: Tensor, widths: Sequence[int], labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Each tap's variance, and the part of it that lies between classes."""
    centre, counts = mean_of(features, rows), labels.bincount()
    squares, sums = torch.zeros_like(centre), centre.new_zeros(len(counts), len(centre))
    for part, own in zip(rows.split(BLOCK), labels.split(BLOCK), strict=True):
        block = features[part].sub_(centre)
        sums.index_add_(0, own, block)
        squares += block.square_().sum(dim=0)
    total, within = (
        torch.stack([tap.sum() for tap in columns.double().split(list(widths))])
        for columns in (squares, sums.square_().sum(dim=0))
    )
    # The mean product of two images of one class, less that of two of different classes. All the
    # products together come to 0, since the features are centred.
    count, same = len(rows), int(counts.square().sum())
    between = (within - total) / max(1, same - count) + within / max(1, count**2 - same)
    return total / max(1, count - 1), between


def _evidence_sample(labels: Tensor) -> Tensor:
    """All the rows, or the first few of each of the largest classes."""
    if len(labels) <= _EVIDENCE_IMAGES:
        return torch.arange(len(labels))
    largest = labels.bincount().argsort(descending=True, stable=True)[:_EVIDENCE_CLASSES]
    each = _EVIDENCE_IMAGES // len(largest)
    return torch.cat([(labels == label).nonzero()[:each, 0] for label in largest])


def _kernels(features: Tensor, widths: Sequence[int]) -> Tensor:
    """[taps, B, B] inner products about the mean."""
    taps = (features - features.mean(dim=0)).split(list(widths), dim=1)
    return torch.stack([tap @ tap.T for tap in taps]).double()
