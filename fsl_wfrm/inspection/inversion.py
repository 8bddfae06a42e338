"""What a worst-case feature looks like: an image that has it, found by gradient descent.

The paper decodes features with a pretrained generator. Here a smoothness prior stands in for it
(Mahendran and Vedaldi, 2015).
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.errors import DivergenceError, InputError, explaining_memory
from fsl_wfrm.images.decoding import UnreadableImage
from fsl_wfrm.images.folders import composed, find_images
from fsl_wfrm.images.labelled import report_unreadable
from fsl_wfrm.images.pixels import Pixels, read_pixels
from fsl_wfrm.model.model import Model, Predictor
from fsl_wfrm.risk import FGSM, WFRM
from fsl_wfrm.runtime.devices import choose_device, own_modes
from fsl_wfrm.runtime.progress import Meter, OnProgress

logger = logging.getLogger(__name__)

KINDS = ("clean", "FGSM-F", "WFRM")

_RATE = 0.02
_USUAL_SHARE = 0.1  # Of the feature's length, for a model that was trained with no radius.


@dataclass(frozen=True)
class Reconstruction:
    kind: str
    pixels: Pixels
    mse: float
    """Against the original, on pixels from 0 to 1."""
    step: float
    """The L2 distance of its feature from the clean one."""
    mismatch: float
    """How far the picture's own feature still is from that feature, as a share of its length."""
    probability: float
    """That the model gives the label, from that feature."""

    @property
    def psnr(self) -> float:
        """In decibels."""
        return -10 * math.log10(self.mse) if self.mse else math.inf

    def figures(self) -> list[str]:
        """The step, probability, MSE, PSNR and mismatch, as they are shown."""
        values = self.step, self.probability, self.mse, self.psnr, self.mismatch
        return list(map(format, values, (".2f", ".3f", ".4f", ".2f", ".3f")))


Inverted = tuple[str, str, Pixels, Sequence[Reconstruction]]
"""An image's name, label and pixels, and a reconstruction for each of `KINDS`."""


def trained_radius(model: Model, width: int) -> float | None:
    """The L2 length of the step that the model's features were trained against, if any."""
    perturbation = model.training["settings"]["perturbation"]
    if not perturbation or perturbation["on_pixels"] or not perturbation["rho"]:
        return None
    dimensions = width if perturbation["type"] == "FGSM" else 1
    return float(perturbation["rho"] * dimensions**0.5 * model.training.get("feature_length", 1))


def worst_cases(
    predictor: Predictor, feature: Tensor, label: int | None, rho: float | None
) -> tuple[int, Tensor]:
    """The label, or else the model's own, and from a [1, width] feature one for each of `KINDS`."""
    assert predictor.readout is not None
    logits, width = predictor.readout.logits, feature.shape[1]
    label = int(logits(feature).argmax()) if label is None else label
    rho = _USUAL_SHARE * float(feature.norm()) if rho is None else rho

    def loss(h: Tensor) -> Tensor:
        # Rises with the cross-entropy, but keeps its gradient when the model is certain.
        own: Tensor = logits(h)[0]
        return torch.cat([own[:label], own[label + 1 :]]).logsumexp(dim=0) - own[label]

    steps = [kind.epsilon(loss, feature) for kind in (FGSM(rho / width**0.5), WFRM(rho))]
    return label, torch.cat([feature, *(feature + step for step in steps)])


def descend_to(
    features_of: Callable[[Tensor], Tensor],
    targets: Tensor,
    start: Tensor,
    steps: int,
    smoothness: float,
    advance: Callable[[int], None],
) -> Tensor:
    """[B, 3, size, size] pictures between 0 and 1 whose features are near `targets`.

    Each is the [3, size, size] `start` plus layers of halving resolution, so that shapes can
    change as readily as textures.
    """
    size = start.shape[-1]
    sides = [size >> halvings for halvings in range(6) if size >> halvings >= min(size, 4)]
    noise = torch.randn(3, size, size, generator=torch.Generator().manual_seed(0)) / 100
    layers = [targets.new_zeros(len(targets), 3, side, side) for side in sides]
    layers[0] += start.logit(eps=0.02) + noise.to(targets)
    optimiser = torch.optim.Adam([layer.requires_grad_() for layer in layers], _RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)

    def pictures() -> Tensor:
        enlarged = [F.interpolate(layer, size, mode="bilinear") for layer in layers]
        return torch.stack(enlarged).sum(dim=0).sigmoid()

    for _ in range(steps):
        x = pictures()
        roughness = sum(x.diff(dim=axis).abs().mean(dim=(1, 2, 3)) for axis in (2, 3))
        optimiser.zero_grad()
        (_mismatch(features_of(x), targets).square() + smoothness * roughness).sum().backward()
        optimiser.step()
        schedule.step()
        advance(1)
    return pictures().detach()


def invert_images(
    model: Model,
    paths: Sequence[Path],
    *,
    count: int,
    rho: float | None,
    steps: int,
    smoothness: float,
    thumbnail: int,
    skip_unreadable: bool,
    device: str,
    progress: OnProgress,
) -> list[Inverted]:
    """The steps work against the class that names an image's folder, or else the model's label."""
    model.require_classes()
    images = _choose(model, paths, count, skip_unreadable)
    predictor = Predictor(model, choose_device(device))
    meter = Meter("inverting", len(images) * steps, progress)
    inverted: list[Inverted] = []
    descend = partial(descend_to, steps=steps, smoothness=smoothness, advance=meter.advance)
    for name, pixels in images:
        folder = composed(Path(name).parent.name)
        given = model.classes.index(folder) if folder in model.classes else None
        with explaining_memory(f"inverting {name}", "Free some, or use --device cpu"):
            label, reconstructions = _invert(
                model, predictor, pixels, given, rho, thumbnail, descend
            )
        inverted.append((name, str(model.classes[label]), pixels, reconstructions))
    return inverted


def _choose(
    model: Model, paths: Sequence[Path], count: int, skip: bool
) -> list[tuple[str, Pixels]]:
    files = []
    for path in paths:
        if not (found := list(find_images(path))):
            raise InputError(f"There are no images in {path}. Check the path.")
        files += found
    if len(files) > count:
        logger.info("Taking %d of the %d images. --count changes that.", count, len(files))
        files = [files[index * len(files) // count] for index in range(count)]
    read = list(read_pixels(files, model.image_size, model.decoding))
    images = [(name, own) for name, own in read if not isinstance(own, UnreadableImage)]
    errors = [own for _, own in read if isinstance(own, UnreadableImage)]
    report_unreadable(errors, skip=skip and bool(images))
    return images


def _invert(
    model: Model,
    predictor: Predictor,
    pixels: Pixels,
    label: int | None,
    rho: float | None,
    thumbnail: int,
    descend: Callable[..., Tensor],
) -> tuple[int, list[Reconstruction]]:
    assert predictor.readout is not None
    device, conventions = predictor.device, model.backbone.conventions
    mean, std = torch.tensor([conventions.mean, conventions.std], device=device)[..., None, None]

    def features_of(x: Tensor) -> Tensor:
        return predictor.encoder.encode((x - mean) / std, predictor.adaptation)

    with own_modes(device), torch.enable_grad():
        original = torch.tensor(pixels, device=device).permute(2, 0, 1) / 255
        feature = features_of(original[None]).detach()
        rho = trained_radius(model, feature.shape[1]) if rho is None else rho
        label, targets = worst_cases(predictor, feature, label, rho)
        pictures = descend(features_of, targets, _blurred(original, thumbnail))
        if not pictures.isfinite().all():
            raise DivergenceError("The reconstruction is not finite. Lower --rho or --smoothness.")
        shown = (255 * pictures).round().byte().permute(0, 2, 3, 1).cpu().numpy()
        figures = zip(
            np.square(shown / 255 - pixels / 255).mean(axis=(1, 2, 3)).tolist(),
            (targets - feature).norm(dim=1).tolist(),
            _mismatch(features_of(pictures), targets).tolist(),
            predictor.readout.logits(targets).softmax(dim=1)[:, label].tolist(),
            strict=True,
        )
    rows = zip(KINDS, shown, figures, strict=True)
    return label, [Reconstruction(kind, picture, *own) for kind, picture, own in rows]


def _blurred(image: Tensor, side: int) -> Tensor:
    """A pooled feature does not say where things are, so a thumbnail does. With none, grey."""
    if not side:
        return torch.full_like(image, 0.5)
    small = F.adaptive_avg_pool2d(image[None], min(side, image.shape[-1]))
    enlarged: Tensor = F.interpolate(small, image.shape[-1], mode="bilinear")
    return enlarged[0]


def _mismatch(features: Tensor, targets: Tensor) -> Tensor:
    share: Tensor = (features - targets).norm(dim=1) / targets.norm(dim=1).clamp(min=1e-12)
    return share
