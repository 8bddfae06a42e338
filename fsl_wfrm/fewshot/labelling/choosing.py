"""The one rule for what to label: cover the pool, and then cover its doubt.

It is MaxHerding's greedy coverage (Bae et al., 2024) in the kernel of `instant`'s prior.
docs/label.md explains it, and docs/results.md has the measurements.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.fewshot.methods.instant import Instant

_SHORTLIST = 1000
_ROUND = 100
"""Picks from one shortlist."""
_SHARPNESS = 2
_DOUBT_FROM_LABELS, _DOUBT_FROM_SHOTS = 30, 5
_SCOUTING_FROM, _SCOUTING_EVERY, _FAR_SHARE = 12, 4, 0.05
_LAYOUT_TAP = 3
_COPY_BY_LAYOUT, _COPY_BY_ALL = 0.7, 0.97


def is_time_for_doubt(labels: int, classes: int) -> bool:
    """A model of fewer labels doubts the wrong images, and coverage alone does better."""
    return classes > 1 and labels >= max(_DOUBT_FROM_LABELS, _DOUBT_FROM_SHOTS * classes)


def margins(logits: Tensor) -> Tensor:
    """[N]: how far each image's best class is ahead of the next."""
    best, second = logits.topk(2).values.unbind(dim=1)
    return best - second


def choose(
    features: Tensor,
    widths: Sequence[int],
    count: int,
    *,
    labelled: Tensor | None = None,
    candidates: Tensor | None = None,
    logits: Tensor | None = None,
) -> list[int]:
    """Rows of the [N, Σ widths] taps, the most useful first. They are best given as sketches.

    `labelled` rows count as cover. Picks are among the rows in `candidates`, by default all the
    others. With a model's [N, way] `logits`, the images that it doubts weigh more.
    """
    labelled = torch.empty(0, dtype=torch.long) if labelled is None else labelled
    is_open = torch.zeros(len(features), dtype=torch.bool)
    is_open[slice(None) if candidates is None else candidates] = True
    is_open[labelled] = False
    if not is_open.any():
        return []
    doubt = torch.ones(len(features))
    if logits is not None:
        ahead = margins(logits)
        doubt = (-ahead / ahead[is_open].mean().clamp(min=1e-6)).exp()

    # A row keeps its luck as the pool grows, so that suggestions don't jump about.
    luck = 1 - torch.rand(len(features), generator=torch.Generator().manual_seed(0))
    space = _Space.of(features[luck.argsort()[:_SHORTLIST]], widths)
    chosen: list[int] = []
    while len(chosen) < count and is_open.any():
        rows, weights = _shortlist(is_open.nonzero()[:, 0], doubt, luck)
        known = features[torch.cat([labelled, torch.tensor(chosen, dtype=torch.long)])]
        wanted = min(count - len(chosen), _ROUND, len(rows))
        picks = _cover(space.points(features[rows]), space.points(known), weights, wanted)
        chosen += rows[picks].tolist()
        is_open[chosen] = False
    return chosen


@dataclass(frozen=True)
class _Points:
    """Two unit vectors an image."""

    whole: Tensor
    layout: Tensor
    """What lies where, which near-copies share. It has no columns if there is no such tap."""

    def compare(self, others: Self) -> tuple[Tensor, Tensor]:
        """[self, others]: their likeness, from 0 to 1, and whether they are near-copies."""
        cosines = self.whole @ others.whole.T
        is_copy = (cosines > _COPY_BY_ALL) | (self.layout @ others.layout.T > _COPY_BY_LAYOUT)
        return (_SHARPNESS * (cosines - 1)).exp(), is_copy


@dataclass(frozen=True)
class _Space:
    """Taps centred on the pool, and weighed as `instant` would weigh them before any label."""

    centre: Tensor
    scales: Tensor
    layout: slice

    @classmethod
    def of(cls, sample: Tensor, widths: Sequence[int]) -> Self:
        own, count = sample[:, : widths[0]], len(sample)
        unit = F.normalize(own - own.mean(dim=1, keepdim=True))
        crowding = float(unit.sum(dim=0).square().sum() - count) / max(1, count * (count - 1))
        shares = Instant().prior(crowding, count)[0][: len(widths)].float()
        centre = sample.mean(dim=0)
        spread = (sample - centre).square_().mean(dim=0)
        variances = torch.stack([tap.sum() for tap in spread.split(list(widths))])
        scales = (shares / variances.clamp(min=1e-5)).sqrt().repeat_interleave(torch.tensor(widths))
        return cls(centre, scales, slice(sum(widths[:_LAYOUT_TAP]), sum(widths[: _LAYOUT_TAP + 1])))

    def points(self, features: Tensor) -> _Points:
        scaled = (features - self.centre).mul_(self.scales)
        return _Points(F.normalize(scaled), F.normalize(scaled[:, self.layout]))


def _shortlist(rows: Tensor, doubt: Tensor, luck: Tensor) -> tuple[Tensor, Tensor]:
    """Some rows, and weights with which they stand for all, by priority sampling."""
    if len(rows) <= _SHORTLIST:
        return rows, doubt[rows]
    priorities, places = (doubt[rows] / luck[rows]).topk(_SHORTLIST + 1)
    kept = rows[places[:-1]]
    return kept, doubt[kept].clamp(min=priorities[-1])


def _cover(points: _Points, known: _Points, weights: Tensor, count: int) -> list[int]:
    """Each pick adds the most cover. An image's cover is its likeness to the nearest known one."""
    covered, is_copy = torch.zeros(len(weights)), torch.zeros(len(weights), dtype=torch.bool)
    if len(known.whole):
        likeness, copies = points.compare(known)
        covered, is_copy = likeness.amax(dim=1), copies.any(dim=1)
    likeness, copies = points.compare(points)
    picks: list[int] = []
    for number in range(len(known.whole) + 1, len(known.whole) + count + 1):
        added = (likeness - covered).clamp_(min=0)
        if number >= _SCOUTING_FROM and number % _SCOUTING_EVERY == 0:
            # A rare class adds little cover in all, so some picks serve the least covered alone.
            lack = (covered.quantile(_FAR_SHARE) - covered).clamp_(min=0)
            gains = (lack > 0) * (added @ lack)
        else:
            gains = added @ weights
        gains[is_copy] -= gains.max() + 1  # They wait until nothing else is left.
        gains[picks] = -torch.inf
        picks.append(int(gains.argmax()))
        covered = covered.maximum(likeness[picks[-1]])
        is_copy |= copies[picks[-1]]
    return picks
