"""The two operations that take nearly all the time, in the form that suits the hardware."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.adapters.hardware import has_bfloat16


def plain_attention(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    scaled: Tensor = query * query.shape[-1] ** -0.5
    return (scaled @ keys.mT).softmax(dim=-1) @ values


@dataclass(frozen=True)
class Kernels:
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor] = F.linear
    attention: Callable[[Tensor, Tensor, Tensor], Tensor] = F.scaled_dot_product_attention
    score_bytes: int = 0
    """What the backward pass keeps for each attention score. Fused attention keeps none."""


def choose_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if dtype == torch.bfloat16 and device.type == "cpu" and has_bfloat16(device):
        return Kernels(attention=plain_attention, score_bytes=2)
    return Kernels()
