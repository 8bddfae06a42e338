"""What the fine-tuning loop asks of an adapter."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from fsl_wfrm.adapters.vit import Adaptation, Encoder


class AdapterState(nn.Module, ABC):
    """The parameters that one episode learns inside the backbone."""

    @abstractmethod
    def forward(self) -> Adaptation:
        """The tensors that the encoder needs, differentiable in the parameters."""

    def penalty(self) -> Tensor | None:
        """A term to add to the loss. Called exactly once a step, so it may update buffers."""
        return None


class Adapter(Protocol):
    """An adapter's settings, as a frozen dataclass."""

    def start(
        self, encoder: Encoder, tokens: Sequence[Tensor], labels: Tensor, generator: torch.Generator
    ) -> AdapterState:
        """Fresh state for a support set, whose tokens come in chunks that fit in memory."""


def class_means(rows: Tensor, labels: Tensor, way: int) -> Tensor:
    """[way, D] means of [B, D] rows. A product, because scattered sums vary from run to run."""
    members = (torch.arange(way, device=labels.device)[:, None] == labels).to(rows.dtype)
    return members @ rows / members.sum(dim=1, keepdim=True)
