"""What a support set says about itself, from its frozen features alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from fsl_wfrm.fewshot.fitting.support import SupportSet
from fsl_wfrm.images.labelled import Label
from fsl_wfrm.results.statistics import wilson_interval

_NEIGHBOURS = 2
_MAX_SUSPECTS = 20
_MAX_EXAMINED = 200
_JUDGES_LABELS_FROM = 60  # A model that is right less often than this would mostly cry wolf.


@dataclass(frozen=True)
class Estimate:
    """How many images were labelled correctly by a model that had not seen them."""

    correct: int
    total: int

    @property
    def accuracy(self) -> float:
        """In percent."""
        return 100 * self.correct / self.total

    def __str__(self) -> str:
        low, high = wilson_interval(self.correct, self.total)
        return (
            f"{self.accuracy:.1f}% ({self.correct} of {self.total} images; "
            f"95% interval {low:.0%} to {high:.0%})"
        )


@dataclass(frozen=True)
class Review:
    counts: dict[Label, int]
    frozen: Estimate | None
    """`instant`'s leave-one-out accuracy, or None if no class has two different images."""
    conflicts: list[list[tuple[str, Label]]]
    """Groups of identical images, as names and labels, that have more than one label."""
    suspects: list[tuple[str, Label, Label]]
    """An image's name, its label, and the class that it looks like. Worst first."""

    def warnings(self) -> list[str]:
        return [
            "Identical images have different labels: "
            + ", ".join(f'{name} ("{label}")' for name, label in group)
            for group in self.conflicts
        ] + [
            f'Possibly mislabelled: {name} is labelled "{label}" but looks like "{other}"'
            for name, label, other in self.suspects
        ]


def review(
    support: SupportSet, rows: Tensor, logits: Tensor, closeness: Callable[[Tensor], Tensor]
) -> Review:
    """From a `Solution`: the held-out `logits` of some `rows`, and its measure of closeness."""
    classes, labels, identities = support.classes, support.labels, support.identities
    counts = dict(zip(classes, support.counts(), strict=True))
    if not len(rows):
        return Review(counts, None, _conflicts(support), [])
    truth = labels[rows][:, None]
    best_rival = logits.scatter(1, truth, -math.inf).max(dim=1)
    margins = logits.gather(1, truth)[:, 0] - best_rival.values
    frozen = Estimate(int((margins > 0).sum()), len(rows))
    if frozen.accuracy < _JUDGES_LABELS_FROM:
        return Review(counts, frozen, _conflicts(support), [])

    # An error is suspect if the image sits well inside the other class, and not just over the
    # border: by half the usual margin, and with its nearest neighbours there too.
    worst = margins.argsort(stable=True)[:_MAX_EXAMINED]
    worst = worst[margins[worst] <= -margins[margins > 0].median() / 2]
    suspects = []
    for row, other, near in zip(
        rows[worst].tolist(),
        best_rival.indices[worst].tolist(),
        closeness(rows[worst]),
        strict=True,
    ):
        near = near.masked_fill(identities == identities[row], -math.inf)
        if (labels[near.topk(min(_NEIGHBOURS, counts[classes[other]])).indices] == other).all():
            suspects.append((support.names[row], classes[labels[row]], classes[other]))
    return Review(counts, frozen, _conflicts(support), suspects[:_MAX_SUSPECTS])


def _conflicts(support: SupportSet) -> list[list[tuple[str, Label]]]:
    groups: dict[int, list[tuple[str, Label]]] = {}
    for name, label, identity in zip(
        support.names, support.labels.tolist(), support.identities.tolist(), strict=True
    ):
        groups.setdefault(identity, []).append((name, support.classes[label]))
    return [group for group in groups.values() if len({label for _, label in group}) > 1]
