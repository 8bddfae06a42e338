"""Everything that prediction needs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fsl_wfrm.adapters.backbone import Backbone
from fsl_wfrm.adapters.hardware import own_modes
from fsl_wfrm.adapters.readout import Readout
from fsl_wfrm.adapters.vit import Adaptation, Encoder
from fsl_wfrm.errors import DivergenceError

Label = str | int | float | bool


@dataclass(frozen=True)
class Model:
    """A backbone and what was learned on it. Tensors are float32, on the CPU."""

    backbone: Backbone
    image_size: int
    adaptation: Adaptation
    readout: Readout
    classes: tuple[Label, ...]
    training: dict[str, Any]
    """How it was made, as JSON. Prediction does not use this."""

    def preprocessing(self) -> dict[str, Any]:
        conventions = self.backbone.conventions
        return {
            "image_size": self.image_size,
            "resize": "squash",
            "interpolation": "bicubic",
            "mean": list(conventions.mean),
            "std": list(conventions.std),
        }


class Predictor(torch.nn.Module):
    """A model on a device: images, as `Encoder.embed` takes them, to [B, way] probabilities."""

    def __init__(
        self, model: Model, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        self.encoder = Encoder(model.backbone, model.image_size, device, dtype)
        self.adaptation = model.adaptation.map(lambda tensor: tensor.to(device))
        self.readout = model.readout.to(device)

    def forward(self, images: Tensor) -> Tensor:
        features = self.encoder.features(self.encoder.embed(images), self.adaptation)
        return self.readout.logits(features).softmax(dim=1)

    def probabilities(self, images: Tensor) -> Tensor:
        """`forward`, checked, on the CPU, and whatever mode the caller is in."""
        with own_modes(self.encoder.device), torch.no_grad():
            probabilities = self.forward(images).cpu()
        if not probabilities.isfinite().all():
            raise DivergenceError("The predictions are not finite. Fit the model again.")
        return probabilities
