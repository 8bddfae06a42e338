"""What an adapter changes in the forward pass.

Shapes: D channels, L blocks, H heads, N prefixes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self

import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.errors import InputError

Weights = Mapping[str, Tensor]

_OWN_FIELDS = ("prefixes", "offsets")
_FOLDED = ("down", "up", "scale", "shift", "centre")


@dataclass(frozen=True)
class Adaptation:
    """Plain tensors, so that a model can be saved and exported without its adapter's code."""

    prefixes: Tensor | None = None
    """[L, 2, H, N, D/H]: keys, then values, that join every image's own."""
    offsets: Tensor | None = None
    """[L, 2, D]: added to the residual stream with the attention branch, then with the MLP."""
    edits: Weights = field(default_factory=dict)
    """By the backbone's names. A weight's name replaces that weight. A linear layer's name with
    `.up` and `.down` adds their product to its weight. Then `.scale` and `.shift`, on a linear
    layer or a LayerNorm, multiply its output channels and add to them. A convolution's name with
    `.centre` adds an [outputs, inputs] matrix to the middle of its kernel."""
    class_tokens: int = 1
    """The feature joins the normed class tokens of this many last blocks."""

    @classmethod
    def of(cls, tensors: Weights, class_tokens: int = 1) -> Self:
        """The inverse of `tensors`."""
        edits = {name: value for name, value in tensors.items() if name not in _OWN_FIELDS}
        return cls(tensors.get("prefixes"), tensors.get("offsets"), edits, class_tokens)

    def tensors(self) -> dict[str, Tensor]:
        own = {name: getattr(self, name) for name in _OWN_FIELDS}
        return {name: value for name, value in own.items() if value is not None} | dict(self.edits)

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        mapped = {name: function(value) for name, value in self.tensors().items()}
        return self.of(mapped, self.class_tokens)


UNADAPTED = Adaptation()


def layer_of(name: str) -> str:
    """From "blocks.0.norm1.bias" to "blocks.0.norm1". A lone weight is its own layer."""
    return name.rpartition(".")[0] or name


def renamed(tensors: Weights, prefixes: Mapping[str, str]) -> dict[str, Tensor]:
    """In each name, the first of the prefixes that it has is replaced."""

    def rename(name: str) -> str:
        old = next((prefix for prefix in prefixes if name.startswith(prefix)), "")
        return prefixes.get(old, "") + name.removeprefix(old)

    return {rename(name): value for name, value in tensors.items()}


def needs_folding(edits: Weights) -> bool:
    return any(name.endswith(_FOLDED) for name in edits)


def fold(edits: Weights, weights: Weights) -> dict[str, Tensor]:
    """The same edits as replacement weights alone, which cost the forward pass nothing."""
    # Some backbones have weights of their own with such names, as Swin V2's `logit_scale`.
    folded = {k: value for k, value in edits.items() if k in weights or not k.endswith(_FOLDED)}
    for layer in dict.fromkeys(layer_of(name) for name in edits if name not in folded):
        down, up, scale, shift, centre = (edits.get(f"{layer}.{kind}") for kind in _FOLDED)
        weight_name, bias_name = f"{layer}.weight", f"{layer}.bias"
        weight = folded.get(weight_name, weights[weight_name])
        bias = folded.get(bias_name, weights.get(bias_name))
        if down is not None and up is not None:
            weight = folded[weight_name] = weight.addmm(up, down)
        if centre is not None:
            rows, columns = (side // 2 for side in weight.shape[2:])
            margins = columns, columns, rows, rows
            folded[weight_name] = weight + F.pad(centre[..., None, None], margins)
        if scale is not None:
            folded[weight_name] = weight * (scale if weight.ndim == 1 else scale[:, None])
            if bias is not None:
                bias = folded[bias_name] = bias * scale
        if shift is not None:
            folded[bias_name] = shift if bias is None else bias + shift
    return folded


def require_fitting_edits(edits: Weights, weights: Weights) -> None:
    """A misspelt name would otherwise learn nothing, and a wrong shape might broadcast."""
    for name, tensor in edits.items():
        shape = _shape_of(name, edits, weights)
        if shape is None:
            raise InputError(
                f'The backbone has no place for the edit "{name}". Give the name of one of its '
                "weights, or a layer's name with .scale, .shift, .centre, or both .down and .up."
            )
        if list(tensor.shape) != shape:
            raise InputError(
                f'The edit "{name}" must have shape {shape}, not {list(tensor.shape)}.'
            )


def _shape_of(name: str, edits: Weights, weights: Weights) -> list[int] | None:
    if name in weights:
        return list(weights[name].shape)
    layer, _, kind = name.rpartition(".")
    weight = weights.get(f"{layer}.weight")
    if weight is not None and weight.ndim == 4 and kind == "centre":
        return list(weight.shape[:2]) if weight.shape[2] * weight.shape[3] % 2 else None
    if weight is None or weight.ndim > 2:
        return None
    if kind in ("scale", "shift", "bias"):
        return [len(weight)]
    down = edits.get(f"{layer}.down")
    if weight.ndim == 1 or down is None or not down.ndim or f"{layer}.up" not in edits:
        return None
    return {"down": [len(down), weight.shape[1]], "up": [len(weight), len(down)]}.get(kind)
