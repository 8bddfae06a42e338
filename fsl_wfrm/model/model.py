"""The one fitted model, whether `fit` or `dg` made it, and its forward pass."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fsl_wfrm.backbones import Backbone, make_encoder
from fsl_wfrm.backbones.adaptation import Adaptation, fold
from fsl_wfrm.backbones.taps import Tap, tapped
from fsl_wfrm.errors import DivergenceError, InputError, require_share
from fsl_wfrm.images.labelled import Label
from fsl_wfrm.images.options import AS_SAVED, Decoding
from fsl_wfrm.model.calibration import Calibration
from fsl_wfrm.model.estimate import WEAK_REJECTION
from fsl_wfrm.model.readout import Readout
from fsl_wfrm.runtime.devices import OVERFLOW, own_modes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class KeptImages:
    """What `--keep-images` adds to a model, so that it can be fitted again with more."""

    pixels: Tensor
    """uint8 [B, size, size, 3]"""
    labels: Tensor
    """[B] indices into the model's classes."""
    names: tuple[str, ...]
    flags: dict[str, Any]
    """Those of `fit` as they were given, such as the method "auto", where `training` differs."""
    groups: tuple[str | None, ...]
    """The group that the user gave each image, if any."""


@dataclass(frozen=True)
class Model:
    """A backbone and what was learned on it. Tensors are float32, on the CPU."""

    backbone: Backbone
    image_size: int
    adaptation: Adaptation
    readout: Readout | None
    """`dg` leaves none when its sources have different classes."""
    classes: tuple[Label, ...]
    training: dict[str, Any]
    """How it was made, as JSON. Prediction does not use this."""
    taps: tuple[Tap, ...] = ()
    seen: tuple[tuple[str, str], ...] | None = None
    """From `dg`: the name and fingerprint of each domain that these weights were trained on."""
    calibration: Calibration | None = None
    decoding: Decoding = AS_SAVED
    """The range and the bands with which its images were read, and new ones must be."""
    kept: KeptImages | None = None

    @property
    def is_from_dg(self) -> bool:
        return self.seen is not None

    @property
    def is_calibrated(self) -> bool:
        return self.calibration is not None

    @property
    def reject(self) -> float | None:
        """The share of known images to turn away, if one was saved from Python."""
        share: float | None = self.training.get("reject")
        return share

    def preprocessing(self) -> dict[str, Any]:
        return {
            "image_size": self.image_size,
            "resize": "squash",
            "interpolation": "bicubic",
            "mean": list(self.backbone.conventions.mean),
            "std": list(self.backbone.conventions.std),
            **self.decoding.stated(),
        }

    def weight_count(self) -> int:
        own = self.backbone.model.state_dict()
        edited = fold(self.adaptation.edits, own) if self.taps else {}  # Taps need both forms.
        parts = own, edited, self.readout.tensors() if self.readout else {}
        return sum(weight.numel() for part in parts for weight in part.values())

    def support_digests(self) -> frozenset[str]:
        """The `image_digest` of each support image. A model of `dg` has none, nor an early one."""
        return frozenset(self.training.get("digests", ()))

    def support_hashes(self) -> list[tuple[str, int]]:
        """Likewise their `short_hashes`."""
        return list(self.training.get("hashes", ()))

    def require_classes(self, reject: float | None = None) -> None:
        require_share(reject)
        if not self.classes:
            raise InputError(
                "This model is an extractor with no classifier, since its sources had different "
                "classes. Use its features, through `embed`, `export` or `dg --backbone`."
            )
        if reject is not None:
            self.require_calibration()

    def require_calibration(self) -> None:
        if self.calibration is None:
            raise InputError(
                "This model is not calibrated, so it cannot tell which images to reject. Calibrate "
                "it on other labelled images with `score --calibrate-into`, or use `fit` with "
                "--calibrate on two or more images a class."
            )
        if self.training.get("rejection_is_weak"):
            logger.warning(WEAK_REJECTION)


class Predictor(torch.nn.Module):
    """A model on a device. It takes uint8 [B, size, size, 3] or normalised [B, 3, size, size]."""

    def __init__(
        self, model: Model, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        adaptation, baked = model.adaptation, {}
        if not model.taps:  # Those need the unedited weights too.
            adaptation, baked = replace(adaptation, edits={}), dict(adaptation.edits)
        with own_modes(torch.device(device)):
            self.encoder = encoder = make_encoder(
                model.backbone, model.image_size, device, dtype, baked
            )
            self.adaptation = encoder.folded(adaptation.map(lambda tensor: tensor.to(device)))
        self.readout, self.taps = model.readout and model.readout.to(device), model.taps
        self.calibration = model.calibration and model.calibration.to(device)
        self.decoding = model.decoding
        self.width = encoder.width * adaptation.class_tokens
        self.device, self.image_size = encoder.device, model.image_size
        tokens = 2**12 if self.device.type == "cpu" else 2**14
        self.batch_size = max(1, min(256, tokens // encoder.token_count))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """`features`, a readout's `logits` and `probabilities`, a calibration's `familiarity`."""
        return self.read(tapped(self.encoder, self.taps, images, self.adaptation))

    def read(self, joined: Tensor) -> dict[str, Tensor]:
        """The outputs of `forward`, from [B, columns] features that are already encoded."""
        outputs = {"features": joined[:, : self.width]}
        if self.readout is None:
            return outputs
        logits = self.readout.logits(joined)
        if self.calibration is not None:
            outputs["familiarity"] = self.calibration.familiarity(logits, joined)
            logits = logits / self.calibration.temperature
        return outputs | {"logits": logits, "probabilities": logits.softmax(dim=1)}

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        """`forward`, checked, on the CPU, and whatever mode the caller is in."""
        with own_modes(self.device), torch.no_grad():
            outputs = {name: value.cpu() for name, value in self.forward(images).items()}
        if not all(value.isfinite().all() for value in outputs.values()):
            remedy = OVERFLOW if self.encoder.dtype == torch.float16 else "Fit the model again."
            raise DivergenceError(f"The predictions are not finite. {remedy}")
        return outputs

    def run(self, pixels: NDArray[np.uint8]) -> dict[str, NDArray[np.float32]]:
        """`outputs` of [B, size, size, 3] pixels, for code that knows nothing of torch."""
        return {name: rows.numpy() for name, rows in self.outputs(torch.from_numpy(pixels)).items()}
