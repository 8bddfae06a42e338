"""DIPA's adapter (Perera and Halgamuge, CVPR 2024): a scale and a shift after every layer."""

from dataclasses import dataclass

import torch

from fsl_wfrm.adapters.adapter import Edits, Setup
from fsl_wfrm.adapters.weights import LayerNorms
from fsl_wfrm.backbones.encoder import Encoder
from fsl_wfrm.backbones.vit import BLOCK_LAYERS, ViTEncoder
from fsl_wfrm.errors import require_integer


@dataclass(frozen=True)
class ScaleShift:
    """Tunes the last `blocks`. A backbone with fewer than either count uses all that it has."""

    blocks: int = 9
    class_tokens: int = 4

    def __post_init__(self) -> None:
        require_integer("blocks", self.blocks, 1)
        require_integer("class_tokens", self.class_tokens, 1)

    def lacks(self, encoder: Encoder) -> str | None:
        return None if isinstance(encoder, ViTEncoder) else "a plain ViT with a class token"

    def start(self, setup: Setup) -> Edits:
        initial = {}
        for index in range(setup.depth)[-self.blocks :]:
            for layer in (f"blocks.{index}.{part}" for part in BLOCK_LAYERS):
                channels = len(setup.weights[f"{layer}.weight"])
                initial[f"{layer}.scale"] = torch.ones(channels)
                initial[f"{layer}.shift"] = torch.zeros(channels)
        return Edits(initial, min(self.class_tokens, setup.depth))


@dataclass(frozen=True)
class ScaleShiftOrNorms(ScaleShift):
    """On a backbone that is not a plain ViT, the normalisation layers learn in their place."""

    def lacks(self, encoder: Encoder) -> str | None:
        return LayerNorms().lacks(encoder)

    def start(self, setup: Setup) -> Edits:
        return LayerNorms().start(setup) if super().lacks(setup.encoder) else super().start(setup)
