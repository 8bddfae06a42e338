"""Labelling by the class names alone, and what the heads that build on that share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from fsl_wfrm.model.readout import LinearReadout, Readout

SCALE = 100.0
"""CLIP's factor from cosines to logits."""


class NamedHead(ABC):
    """A head in closed form that reads the class names. Its method has no adapter and no steps."""

    @abstractmethod
    def fit(self, support: Tensor, labels: Tensor, names: Tensor) -> Readout:
        """From [B, D] features and [way, D] names, all of length 1, as the readout's input is."""


@dataclass(frozen=True)
class ZeroShot(NamedHead):
    """The cosine to each class's name (Radford et al., 2021). The images teach it nothing."""

    def fit(self, support: Tensor, labels: Tensor, names: Tensor) -> Readout:
        return LinearReadout(SCALE * names)
