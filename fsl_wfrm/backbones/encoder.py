"""What methods and fitted models ask of a backbone."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from fsl_wfrm.backbones.adaptation import (
    UNADAPTED,
    Adaptation,
    Weights,
    fold,
    needs_folding,
    require_fitting_edits,
)
from fsl_wfrm.backbones.backbone import Backbone
from fsl_wfrm.runtime.devices import upload
from fsl_wfrm.runtime.scaling import with_loss_scaling

logger = logging.getLogger(__name__)

Tokens = tuple[Tensor | None, Tensor]
"""At one depth: the [B, D] class token, if there is one, and [B, grid², D] patches along rows."""
Halves = tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Adaptation], Tensor]]


class Encoder(ABC):
    """A backbone made ready for one image size, device and precision.

    `dtype` is that of the matrix products. Weights and features stay in `stream_dtype`, which is
    at least float32. `edits`, on the CPU, are made once and for all. Images are uint8
    [B, size, size, 3], or normalised [B, 3, size, size], and never affect each other.
    """

    width: int
    """Of the unadapted feature."""
    depth: int
    """How many blocks or stages there are."""
    token_count: int
    """An image's tokens, by which chunks are sized."""
    heads = 0

    def __init__(
        self,
        backbone: Backbone,
        image_size: int,
        device: torch.device | str,
        dtype: torch.dtype,
        edits: Weights | None,
    ) -> None:
        self.backbone, self.image_size = backbone, image_size
        self.device, self.dtype = torch.device(device), dtype
        self.stream_dtype = torch.promote_types(dtype, torch.float32)
        stored = {name: value.detach() for name, value in backbone.model.named_parameters()}
        self._stored: Weights = stored | fold(edits or {}, stored)
        statistics = [backbone.conventions.mean, backbone.conventions.std]
        self._mean, self._std = self._stream(torch.tensor(statistics, dtype=self.stream_dtype))

    @abstractmethod
    def encode(self, images: Tensor, adaptation: Adaptation = UNADAPTED) -> Tensor:
        """[B, width × class tokens]: the model's own pooled feature."""

    @abstractmethod
    def by_depth(self, images: Tensor, depths: Collection[int]) -> tuple[Tensor, dict[int, Tokens]]:
        """From one unadapted pass: the feature, and the tokens after so many blocks or stages."""

    @abstractmethod
    def graph_bytes(self, adaptation: Adaptation) -> int:
        """The memory that one image's activations hold between the forward and backward pass."""

    def both_passes(
        self, images: Tensor, depths: Collection[int], adaptation: Adaptation
    ) -> tuple[Tensor, Tensor, dict[int, Tokens]]:
        """What `encode` gives, then what `by_depth` does, with any work in common done once."""
        return self.encode(images, adaptation), *self.by_depth(images, depths)

    def halves(self, adaptation: Adaptation) -> Halves | None:
        """`encode` as a first part that this kind of adaptation leaves alone, and the rest."""
        return None

    def compile(self) -> None:
        """From here on, fine-tune through torch.compile."""
        logger.info('Only plain ViTs are compiled, so "%s" runs eagerly.', self.backbone.name)

    def check(self, adaptation: Adaptation) -> None:
        """Refuse an adaptation that does not fit this backbone."""
        require_fitting_edits(adaptation.edits, self._stored)

    @cached_property
    def weights(self) -> Weights:
        """The backbone's parameters, by its module's names, on the device."""
        return {name: self._stream(value) for name, value in self._stored.items()}

    def folded(self, adaptation: Adaptation) -> Adaptation:
        """The same adaptation, in the form that is quickest to use more than once."""
        if not needs_folding(adaptation.edits):
            return adaptation
        return replace(adaptation, edits=fold(adaptation.edits, self.weights))

    def normalise(self, images: Tensor) -> Tensor:
        """[B, 3, size, size], on the device."""
        pixels = upload(images, self.device).to(self.stream_dtype)
        if images.dtype != torch.uint8:
            return pixels
        return (pixels / 255).sub(self._mean).div(self._std).permute(0, 3, 1, 2)

    def _scaled(
        self, forward: Callable[[Adaptation], Tensor], inputs: Tensor, adaptation: Adaptation
    ) -> Tensor:
        """`forward(adaptation)`, which also reads `inputs`, with the loss scaling of float16."""
        if self.dtype != torch.float16:
            return forward(adaptation)
        # Views, because the inputs or one of these tensors may be computed from another.
        own = adaptation.map(lambda tensor: tensor.view_as(tensor))
        return with_loss_scaling(lambda: forward(own), [inputs, *own.tensors().values()])

    def _stream(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.stream_dtype)
