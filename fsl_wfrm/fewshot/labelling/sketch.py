"""Features short enough to hold for a whole pool, and to scan after every label."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_WIDEST = 512
_WIDEST_FEATURE = 1536
"""Up to this width the backbone's own feature stays whole, to be compared with class names."""


def sketch_widths(widths: Sequence[int]) -> list[int]:
    feature = widths[0] if widths[0] <= _WIDEST_FEATURE else _WIDEST
    return [feature, *(min(width, _WIDEST) for width in widths[1:])]


def sketch(features: Tensor, widths: Sequence[int]) -> Tensor:
    """[B, Σ widths] taps, with each wide one folded to 512 columns.

    Columns get random signs and are then summed in strides, which is a count sketch. It keeps
    inner products, on average exactly. Projects store these, so the signs can never change.
    """
    parts = []
    for tap, width in zip(features.split(list(widths), dim=1), sketch_widths(widths), strict=True):
        if tap.shape[1] > width:
            signed = F.pad(tap * _signs(tap.shape[1]), (0, -tap.shape[1] % _WIDEST))
            tap = signed.unflatten(1, (-1, _WIDEST)).sum(dim=1)
        parts.append(F.normalize(tap, dim=1))
    return torch.cat(parts, dim=1)


@cache
def _signs(width: int) -> Tensor:
    # NumPy promises that this generator's stream is the same in every release.
    return torch.from_numpy(np.random.RandomState(0).choice([-1, 1], width)).float()
