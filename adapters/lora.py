"""Low-rank adaptation (Hu et al., 2021) of every block's qkv projection."""

from dataclasses import dataclass

import torch

from fsl_wfrm.adapters.adapter import Edits, Setup
from fsl_wfrm.errors import require_integer


@dataclass(frozen=True)
class LoRA:
    """W + up·down, with no further scaling. `down` starts as a linear layer would, `up` at 0."""

    rank: int = 4

    def __post_init__(self) -> None:
        require_integer("rank", self.rank, 1)

    def start(self, setup: Setup) -> Edits:
        initial: dict[str, torch.Tensor] = {}
        bound = setup.width**-0.5
        for layer in (f"blocks.{index}.attn.qkv" for index in range(setup.depth)):
            outputs, inputs = setup.weights[f"{layer}.weight"].shape
            down = torch.empty(self.rank, inputs).uniform_(-bound, bound, generator=setup.generator)
            initial |= {f"{layer}.down": down, f"{layer}.up": torch.zeros(outputs, self.rank)}
        return Edits(initial)
