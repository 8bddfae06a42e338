"""Model files of earlier formats, brought to the newest as they are read."""

from typing import Any

from torch import Tensor

from fsl_wfrm.backbones import Backbone
from fsl_wfrm.backbones.adaptation import renamed
from fsl_wfrm.backbones.taps import Tap

_DG_NAMES = {
    "extractor.offsets": "adaptation.offsets",
    "extractor.": "backbone.",
    "classifier.": "readout.",
}
_TWO_THIRDS = "two thirds"


def upgrade(
    version: int, description: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if version < 6:
        description, tensors = _to_version_6(version, description, tensors)
    return description, tensors


def taps_of(description: dict[str, Any], backbone: Backbone) -> tuple[Tap, ...]:
    """Version 4 gave one depth as a share of the blocks, which only the backbone can count."""
    taps = []
    for kind, depth in description["taps"]:
        if depth == _TWO_THIRDS:
            depth = 2 * len(list(backbone.model.get_submodule("blocks").children())) // 3
        taps.append(Tap(kind, depth))
    return tuple(taps)


def _to_version_6(
    version: int, old: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Versions 1 to 5 left out the keys that they did not need, and `dg` had its own names."""
    architecture = old.get("architecture", old.get("extractor"))
    backbone = {"fingerprint": None, "conventions": {}, "edited": {}} | old["backbone"]
    backbone["architecture"] = None if architecture == {"type": "offsets"} else architecture
    backbone |= {"source": [{"text": backbone["name"], "routes": []}], "commit": None}
    blended = [["feature", 0], ["layout", _TWO_THIRDS]]
    kept = old.get("kept")
    description = {
        "classes": old["classes"],
        "preprocessing": old["preprocessing"],
        "decoding": old.get("decoding", {}) | {"first_page": version < 5, "always_on_white": True},
        "backbone": backbone,
        "class_tokens": old.get("class_tokens", 1),
        "taps": blended if old.get("blended") else old.get("taps", []),
        "logit_scale": old.get("logit_scale"),
        "training": old["training"],
        "seen": old.get("seen"),
        "kept": kept and kept | {"groups": [None] * len(kept["names"])},
    }
    return description, renamed(tensors, _DG_NAMES)
