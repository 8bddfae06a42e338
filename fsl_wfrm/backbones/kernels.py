"""The two operations that take nearly all the time, in the form that suits the hardware."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.runtime.devices import has_bfloat16


def plain_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    product: Callable[[Tensor, Tensor], Tensor] = torch.matmul,
) -> Tensor:
    scores = product(query * query.shape[-1] ** -0.5, keys.mT)
    return product(scores.softmax(dim=-1), values)


class _WidenedProduct(torch.autograd.Function):
    """What 16-bit hardware does: sum in float32, and round the result once.

    On a CPU without that hardware, this is several times faster than PyTorch's own emulation.
    """

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
        wants_left, wants_right = ctx.needs_input_grad[:2]
        ctx.save_for_backward(left if wants_right else None, right if wants_left else None)
        result = left.float() @ right.float()
        return (result if bias is None else result.add_(bias)).to(left.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        wide = gradient.float()
        gradients = (
            None if right is None else wide @ right.float().mT,
            None if left is None else left.float().mT @ wide,
            wide if any(ctx.needs_input_grad[2:]) else None,
        )
        return gradients[: len(ctx.needs_input_grad)]  # Autograd sums and rounds them to fit.


def widened_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = _WidenedProduct.apply(x, weight.mT, bias)
    return result


@dataclass(frozen=True)
class Kernels:
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor] = F.linear
    attention: Callable[[Tensor, Tensor, Tensor], Tensor] = F.scaled_dot_product_attention
    score_bytes: int = 0
    """What the backward pass keeps for each attention score. Fused attention keeps none."""


def choose_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "mps":
        return Kernels(score_bytes=4)  # Its fused attention has no backward pass.
    if dtype.itemsize > 2 or device.type != "cpu":
        return Kernels()
    if dtype == torch.bfloat16 and has_bfloat16(device):
        return Kernels(attention=plain_attention, score_bytes=2)
    return Kernels(widened_linear, partial(plain_attention, product=_WidenedProduct.apply), 2)
