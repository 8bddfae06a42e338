"""A wrapper around any encoder, whose feature joins what the frozen backbone has at several depths.

Model files depend on these definitions.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.backbones.adaptation import UNADAPTED, Adaptation
from fsl_wfrm.backbones.encoder import Encoder, Tokens

_SIDE = 4
CELLS = _SIDE**2
_OWN = ("feature", "unscaled")


class Tap(NamedTuple):
    kind: str
    """ "feature" is the model's own. After `depth` blocks or stages, "token" is the class token,
    "mean" the mean patch, and "layout" the mean patch of each cell of a grid, less the mean of the
    cells: what lies where, of which a pooled feature keeps little. "unscaled" is the model's own
    feature at its own length, so that one pass can serve methods with and without taps."""
    depth: int = 0


def tapped(
    encoder: Encoder, taps: Sequence[Tap], images: Tensor, adaptation: Adaptation = UNADAPTED
) -> Tensor:
    """The adapted feature, if anything is adapted, and then the taps, each of length 1.

    With no taps, it is the encoder's feature as it is.
    """
    if not taps:
        return encoder.encode(images, adaptation)
    if not adaptation.tensors():
        return torch.cat(_read(taps, *encoder.by_depth(images, _depths(taps))), dim=1)
    adapted, feature, tokens = encoder.both_passes(images, _depths(taps), adaptation)
    return torch.cat([F.normalize(adapted, dim=1), *_read(taps, feature, tokens)], dim=1)


@torch.no_grad()
def tap_widths(encoder: Encoder, taps: Sequence[Tap]) -> list[int]:
    """How many columns each tap has."""
    if not taps:
        return []
    blank = torch.zeros(1, encoder.image_size, encoder.image_size, 3, dtype=torch.uint8)
    return [part.shape[1] for part in _read(taps, *encoder.by_depth(blank, _depths(taps)))]


def _depths(taps: Sequence[Tap]) -> set[int]:
    return {tap.depth for tap in taps if tap.kind not in _OWN}


def _read(taps: Sequence[Tap], feature: Tensor, tokens: dict[int, Tokens]) -> list[Tensor]:
    parts = [feature if t.kind in _OWN else _pool(t.kind, tokens[t.depth]) for t in taps]
    pairs = zip(taps, parts, strict=True)
    return [part if tap.kind == "unscaled" else F.normalize(part, dim=1) for tap, part in pairs]


def _pool(kind: str, tokens: Tokens) -> Tensor:
    token, patches = tokens
    if kind == "layout":
        return (cell_weights(math.isqrt(patches.shape[1]), patches) @ patches).flatten(1)
    return patches.mean(dim=1) if kind == "mean" or token is None else token


def cell_weights(grid: int, like: Tensor) -> Tensor:
    """[CELLS, grid²]: the layout, as a matrix on the patches. Both run along rows."""
    # As adaptive pooling divides a side, in operations that need no upload and that ONNX has.
    cell, patch = (torch.arange(count, device=like.device) for count in (_SIDE, grid))
    inside = ((patch + 1) * _SIDE > cell[:, None] * grid) & (
        patch * _SIDE < (cell[:, None] + 1) * grid
    )
    bands = inside.to(like.dtype) / inside.sum(dim=1, keepdim=True)
    cells = (bands[:, None, :, None] * bands[None, :, None, :]).reshape(CELLS, grid * grid)
    return cells - cells.mean(dim=0)
