"""Adapters that tune copies of the backbone's own weights."""

import re
from dataclasses import dataclass

from fsl_wfrm.adapters.adapter import Edits, Setup
from fsl_wfrm.backbones.encoder import Encoder

_TOKENS = re.compile(r"cls_token|class_embedding|pos_embed|position_embed")


@dataclass(frozen=True)
class LayerNorms:
    """LN-Tune (Basu et al., 2023): the weight and bias of every normalisation layer."""

    def lacks(self, encoder: Encoder) -> str | None:
        return None if _norm_weights(encoder) else "normalisation layers"

    def start(self, setup: Setup) -> Edits:
        return Edits({name: setup.weights[name] for name in _norm_weights(setup.encoder)})


@dataclass(frozen=True)
class NormsAndTokens:
    """What moves in P>M>F's released fine-tuning: the norms, the class token and the positions.

    It optimises every weight, but autocast's cache keeps serving the first step's linear layers.
    """

    def lacks(self, encoder: Encoder) -> str | None:
        return LayerNorms().lacks(encoder)

    def start(self, setup: Setup) -> Edits:
        names = _norm_weights(setup.encoder) + list(filter(_TOKENS.search, setup.weights))
        return Edits({name: setup.weights[name] for name in names})


@dataclass(frozen=True)
class AllWeights:
    """Full fine-tuning."""

    def start(self, setup: Setup) -> Edits:
        return Edits(setup.weights)


def _norm_weights(encoder: Encoder) -> list[str]:
    """Libraries share no base class for their layer, batch, group and RMS norms, only the word."""
    return [
        name
        for prefix, layer in encoder.backbone.model.named_modules()
        if any("Norm" in kind.__name__ for kind in type(layer).__mro__)
        for name, value in layer.named_parameters(prefix, recurse=False)
        if name.endswith((".weight", ".bias")) and value.squeeze().ndim <= 1
    ]
