"""The networks that domain generalisation trains: from pixels to one feature vector an image."""

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from fsl_wfrm.backbones import Backbone, Encoder, make_encoder
from fsl_wfrm.backbones.adaptation import UNADAPTED, Adaptation
from fsl_wfrm.backbones.checkpoints import hash_weights
from fsl_wfrm.backbones.modules import build_module, explaining_size, pooled, run
from fsl_wfrm.errors import InputError
from fsl_wfrm.images.labelled import Label
from fsl_wfrm.model.model import Model
from fsl_wfrm.model.readout import Readout
from fsl_wfrm.runtime.devices import upload
from fsl_wfrm.runtime.scaling import with_loss_scaling


@dataclass(frozen=True)
class Extractor:
    """What a training starts from. A plain ViT stays frozen, and only its offsets are trained."""

    backbone: Backbone
    image_size: int
    weights: Mapping[str, Tensor] | None
    """Of what is trained. Without any, each module starts from torch's random stream."""
    seen: tuple[tuple[str, str], ...] = ()
    """The name and fingerprint of each domain that `dg` has trained these weights on."""
    tune: tuple[str, ...] = ()
    """The parts of it that are trained. None named means all."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    dtype: torch.dtype = torch.float32
    """That of its products."""

    def build(self) -> "Features":
        """A module of its own, in evaluation mode."""
        backbone, size = self.backbone, self.image_size
        with explaining_size(backbone.name, size):
            if backbone.architecture is not None:
                body = build_module(backbone.name, backbone.architecture, size, self.weights)
            else:
                body = OffsetViT(make_encoder(backbone, size, self.device, self.dtype))
                body.load_state_dict(self.weights or body.state_dict())
            features = Features(self, body)
        _tune_only(features.body, self.tune)
        return features

    def fingerprint(self) -> str:
        """Stored runs hold this value, so its recipe can never change."""
        backbone = self.backbone
        if backbone.architecture and backbone.architecture["type"] == "transformers":
            return backbone.fingerprint()  # Its tensors' names and its settings change with it.
        frozen = backbone.fingerprint() if backbone.is_plain_vit else None
        header = json.dumps([backbone.architecture or {"type": "offsets"}, frozen], sort_keys=True)
        return hash_weights(header, self.weights or {})

    def model(
        self, readout: Readout | None, classes: tuple[Label, ...], training: dict[str, Any]
    ) -> Model:
        """The fitted model that has these weights."""
        backbone, adaptation, weights = self.backbone, UNADAPTED, self.weights or {}
        if backbone.is_plain_vit:
            adaptation = Adaptation.of(weights)
        else:
            backbone = replace(backbone, model=deepcopy(backbone.model))
            backbone.model.load_state_dict(weights)
        size, seen = self.image_size, self.seen
        return Model(backbone, size, adaptation, readout, classes, training, seen=seen)


class Features(nn.Module):
    """Normalised [B, 3, size, size] images to [B, width] features, in at least float32."""

    mean: Tensor
    std: Tensor

    def __init__(self, extractor: Extractor, body: nn.Module) -> None:
        super().__init__()
        device, dtype = extractor.device, extractor.dtype
        self.body, pixels = body, extractor.backbone.conventions
        # An encoder sees to its own precision.
        self.reduced = dtype if dtype.itemsize == 2 and not isinstance(body, OffsetViT) else None
        stream = torch.promote_types(dtype, torch.float32)
        for name, values in (("mean", pixels.mean), ("std", pixels.std)):
            channels = torch.tensor(values, dtype=stream).view(-1, 1, 1)
            self.register_buffer(name, channels, persistent=False)
        self.to(device, stream).eval()
        for module in body.modules():
            if isinstance(module, nn.Conv2d):  # As the images are, which spares a reordering.
                module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
        with torch.no_grad():
            sample = self(self.mean.new_zeros(1, 3, extractor.image_size, extractor.image_size))
        self.width: int = sample.shape[1]

    def normalise(self, pixels: Tensor) -> Tensor:
        """From [B, 3, size, size] values between 0 and 1."""
        return (pixels - self.mean) / self.std

    def scale(self, images: Tensor) -> Tensor:
        """From uint8 [B, size, size, 3] to [B, 3, size, size] values between 0 and 1."""
        return upload(images, self.mean.device).permute(0, 3, 1, 2).to(self.mean.dtype) / 255

    def forward(self, images: Tensor) -> Tensor:
        if self.reduced == torch.float16:
            return with_loss_scaling(lambda: self._run(images), [images, *self.body.parameters()])
        return self._run(images)

    def _run(self, images: Tensor) -> Tensor:
        enabled = self.reduced is not None
        # Inside any other autocast block, its cache would keep serving the first step's weights.
        with torch.autocast(images.device.type, self.reduced, enabled, cache_enabled=False):
            features = pooled(run(self.body, images))
        return features.to(self.mean.dtype)


class OffsetViT(nn.Module):
    """A frozen ViT with eTT's offsets, which are its only parameters."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.offsets = nn.Parameter(torch.zeros(encoder.depth, 2, encoder.width))

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder.encode(images, Adaptation(offsets=self.offsets))


def _tune_only(body: nn.Module, parts: Sequence[str]) -> None:
    """Freeze all but these submodules. With none named, freeze nothing."""
    parameters = dict(body.named_parameters())
    tuned: set[str] = set()
    for part in parts:
        inside = {name for name in parameters if f"{name}.".startswith(f"{part}.")}
        if not inside:
            known = ", ".join(dict.fromkeys(name.split(".")[0] for name in parameters))
            raise InputError(
                f'The backbone has no part "{part}". Give --tune all, offsets, or some of: {known}.'
            )
        tuned |= inside
    for name, parameter in parameters.items():
        parameter.requires_grad_(name in tuned or not parts)
