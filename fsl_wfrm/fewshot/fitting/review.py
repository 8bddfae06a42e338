"""What a support set says about itself, from its frozen features alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fsl_wfrm.fewshot.fitting.support import SupportSet
from fsl_wfrm.images.labelled import Label
from fsl_wfrm.model.calibration import HeldOut

_NEIGHBOURS = 2
_MAX_SUSPECTS = 20
_MAX_EXAMINED = 200
_JUDGES_LABELS_FROM = 60  # A model that is right less often than this would mostly cry wolf.


@dataclass(frozen=True)
class Suspect:
    """An image that may have the wrong label."""

    path: str
    position: int
    """Among the images that were given."""
    label: Label
    looks_like: Label


def label_warnings(support: SupportSet, suspects: Sequence[Suspect]) -> list[str]:
    copies: dict[int, list[tuple[str, Label]]] = {}
    for name, label, identity in zip(
        support.names, support.labels.tolist(), support.identities.tolist(), strict=True
    ):
        copies.setdefault(identity, []).append((name, support.classes[label]))
    conflicts = [own for own in copies.values() if len({label for _, label in own}) > 1]
    return [
        "Identical images have different labels: "
        + ", ".join(f'{name} ("{label}")' for name, label in own)
        for own in conflicts
    ] + [
        f'Possibly mislabelled: {suspect.path} is labelled "{suspect.label}" but looks like '
        f'"{suspect.looks_like}"'
        for suspect in suspects
    ]


def find_suspects(
    support: SupportSet, held_out: HeldOut, rows: Tensor, taps: Tensor, scales: Tensor
) -> list[Suspect]:
    """From the `rows` that were held out, and all the images' taps with `instant`'s scales."""
    if held_out.estimate().accuracy < _JUDGES_LABELS_FROM:
        return []
    truth, classes, labels = held_out.labels[:, None], support.classes, support.labels
    best_rival = held_out.logits.scatter(1, truth, -math.inf).max(dim=1)
    margins = held_out.logits.gather(1, truth)[:, 0] - best_rival.values

    # An error is suspect if the image sits well inside the other class, and not just over the
    # border: by half the usual margin, and with its nearest neighbours in other groups there too.
    worst = margins.argsort(stable=True)[:_MAX_EXAMINED]
    worst = worst[margins[worst] <= -margins[margins > 0].median() / 2]
    closeness = (taps[rows[worst]] * scales**2) @ taps.T
    suspects = []
    for row, other, near in zip(
        rows[worst].tolist(), best_rival.indices[worst].tolist(), closeness, strict=True
    ):
        seen, neighbours = support.groups == support.groups[row], []
        rivals = support.groups[(labels == other) & ~seen].unique()
        for _ in range(min(_NEIGHBOURS, len(rivals))):
            neighbours.append(int(near.masked_fill(seen, -math.inf).argmax()))
            seen = seen | (support.groups == support.groups[neighbours[-1]])
        if (labels[neighbours] == other).all():
            name, position = support.names[row], support.positions[row]
            suspects.append(Suspect(name, position, classes[labels[row]], classes[other]))
    return suspects[:_MAX_SUSPECTS]
