"""Noticing pictures that decode without an error, yet have lost most of what their files hold."""

import logging
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
from PIL import Image

logger = logging.getLogger(__name__)

SLIVER_LEVELS = 65
"""Fourteen bits in a 16-bit file reach from level 0 to level 64."""

_SIDE = 64
_OUTLIERS = 12  # One in a thousand, for hot and dead pixels.


class Glance(NamedTuple):
    """What matters here of one decoded picture."""

    scale: tuple[str, float, float]
    """The type of its samples, and the values that became black and white."""
    darkest: int
    lightest: int
    remark: str | None


def glance(picture: Image.Image) -> Glance:
    levels = np.asarray(picture.resize((_SIDE, _SIDE), Image.Resampling.NEAREST))
    ends = np.sort(levels, None, kind="stable")[[_OUTLIERS, -1 - _OUTLIERS]].tolist()
    scale = picture.info.get("scale", ("uint8", 0, 255))
    return Glance(scale, ends[0], ends[1], picture.info.get("remark"))


def on_one_scale(glances: Counter[Glance]) -> tuple[int | None, Counter[Glance]]:
    """The largest white, if integers that imply none have had several, and the glances under it."""
    free = {seen for seen in glances if seen.scale[0].startswith(("int", "uint32", "uint64"))}
    whites = {seen.scale[2] for seen in free}
    if len(whites) < 2:
        return None, glances
    rescaled: Counter[Glance] = Counter()
    for seen, count in glances.items():
        if seen in free:
            kind, black, white = seen.scale
            darkest, lightest = (
                round(n * white / max(whites)) for n in (seen.darkest, seen.lightest)
            )
            seen = Glance((kind, black, max(whites)), darkest, lightest, seen.remark)
        rescaled[seen] += count
    return int(max(whites)), rescaled


def warn_of_losses(glances: Counter[Glance]) -> None:
    """Pictures on one scale are judged together, since any one of them may simply be dark."""
    groups: dict[tuple[str, float, float], list[Glance]] = defaultdict(list)
    remarks: Counter[str | None] = Counter()
    for seen, count in glances.items():
        groups[seen.scale].append(seen)
        remarks[seen.remark] += count
    for remark in filter(None, remarks):
        logger.warning("%d image(s) %s.", remarks[remark], remark)

    for group in groups.values():
        counts = [glances[seen] for seen in group]
        darkest = np.sort(np.repeat([seen.darkest for seen in group], counts))
        lightest = np.sort(np.repeat([seen.lightest for seen in group], counts))
        tenth = sum(counts) // 10
        if (used := lightest[-1 - tenth] - darkest[tenth] + 1) <= SLIVER_LEVELS:
            logger.warning(
                "%d image(s) use only a sliver of their range: %d of the 256 levels from black to "
                "white. If they hold fewer bits than their files allow, state the values of black "
                "and white with --pixel-range, such as 0,1023 for ten bits.",
                sum(counts),
                used,
            )
    for kind in {kind for kind, _, _ in groups}:
        whites = sorted(white for other, _, white in groups if other == kind)
        if len(whites) > 1:
            logger.warning(
                "White is %g in some images of %s and %g in others. If they are on one scale, "
                "state it with --pixel-range.",
                whites[0],
                kind,
                whites[-1],
            )
