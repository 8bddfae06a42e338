"""Model files of earlier formats, brought to the newest as they are read."""

from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.backbones import Backbone
from fsl_wfrm.backbones.adaptation import renamed
from fsl_wfrm.backbones.taps import Tap
from fsl_wfrm.images.likeness import image_digest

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
    tensors = renamed(tensors, _DG_NAMES)
    if "calibration.weights" in tensors:
        tensors["calibration.weights"] = F.pad(tensors["calibration.weights"], (0, 2))
        tensors["calibration.direction"] = torch.zeros(1)
        count = len(tensors["calibration.scores"])
        if kept and count != _held_out_count(old["training"], kept["flags"], tensors):
            description["training"] = old["training"] | {"calibrated_on": count}
    return description, tensors


def _held_out_count(
    training: dict[str, Any], flags: dict[str, Any], tensors: dict[str, Tensor]
) -> int:
    """How many scores `fit` itself would have left. The files do not say who calibrated them."""
    if training["method"] != "instant" and not flags.get("calibrate"):
        return 0
    digests = map(image_digest, tensors["kept.pixels"].numpy())
    distinct = set(zip(tensors["kept.labels"].tolist(), digests, strict=True))
    return sum(count for count in Counter(label for label, _ in distinct).values() if count > 1)
