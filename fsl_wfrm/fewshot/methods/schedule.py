"""How a method's parameters are optimised."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fsl_wfrm.errors import require_between, require_choice, require_integer, require_positive


@dataclass(frozen=True)
class Schedule:
    """Every step takes the whole support set. The ratios multiply `lr`. Heads never decay."""

    steps: int = 40
    lr: float = 1e-3
    adapter_lr_ratio: float = 0.5
    adapter_weight_decay: float = 0.01
    eps: float = 1e-4
    head_lr_ratio: float = 1.0
    optimiser: str = "adamw"
    momentum: float = 0.9
    """β₁ of AdamW and NAdam. Adadelta has none."""
    anneal: bool = False
    """Lower the rates in a straight line towards 0, after a first step of half the size."""

    def __post_init__(self) -> None:
        require_integer("--steps", self.steps, 0)
        require_positive("--lr", self.lr)
        for name in ("adapter_lr_ratio", "adapter_weight_decay", "eps", "head_lr_ratio"):
            require_between(name, getattr(self, name), 0)
        require_choice("optimiser", self.optimiser, ("adamw", "nadam", "adadelta"))
        require_between("momentum", self.momentum, 0, 0.999)

    def factor(self, step: int) -> float:
        """What multiplies the rates at this step, counted from 0."""
        if not self.anneal:
            return 1.0
        return 1 - step / self.steps if step else 0.5

    def start(self, head: Iterable[Tensor], adapter: Iterable[Tensor]) -> torch.optim.Optimizer:
        groups: list[dict[str, Any]] = [
            {"params": list(head), "lr": self.lr * self.head_lr_ratio, "weight_decay": 0.0},
            {
                "params": list(adapter),
                "lr": self.lr * self.adapter_lr_ratio,
                "weight_decay": self.adapter_weight_decay,
            },
        ]
        if self.optimiser == "adadelta":
            return torch.optim.Adadelta(groups, eps=self.eps)
        betas = self.momentum, 0.999
        if self.optimiser == "nadam":
            return torch.optim.NAdam(
                groups, betas=betas, eps=self.eps, decoupled_weight_decay=True, foreach=True
            )
        return torch.optim.AdamW(groups, betas=betas, eps=self.eps, fused=True)
