"""A few-shot classifier with scikit-learn's conventions."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from fsl_wfrm.errors import InputError, require_share
from fsl_wfrm.fewshot.fitting.fitter import FitSettings, Fitter
from fsl_wfrm.fewshot.fitting.support import SupportSet
from fsl_wfrm.fewshot.fitting.updating import (
    require_kept,
    require_same_pixels,
    stored_flags,
    updated_support,
)
from fsl_wfrm.fewshot.methods.method import Method
from fsl_wfrm.images.labelled import Label
from fsl_wfrm.images.options import Decoding
from fsl_wfrm.images.pixels import read_pixels
from fsl_wfrm.model.estimator import Estimator, as_labels, images_and_labels
from fsl_wfrm.model.file import ModelFile, save_model
from fsl_wfrm.model.model import Model, Predictor
from fsl_wfrm.runtime.arguments import StrPath
from fsl_wfrm.runtime.devices import choose_device

logger = logging.getLogger(__name__)


class FewShotClassifier(Estimator, ClassifierMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Learns classes from a few images of each. The parameters are the flags of `fsl-wfrm fit`.

    Images are paths, PIL images, arrays of [height, width] or [height, width, channels], or tensors
    of [channels, height, width], in uint8 or as floats from 0 to 1. They may differ in size, and
    may come in a Dataset, a DataLoader, a folder or a zip. `reject` is the flag of `predict`,
    and implies `calibrate`.

    Attributes:
        classes_: The sorted labels, in the order of `predict_proba`'s columns.
        method_: The method that was fitted, which "auto" chose if it was asked to. It is
            "custom" for a `Method` of your own.
    """

    _was_embedded = False

    def __init__(
        self,
        method: str | Method = "auto",
        *,
        backbone: StrPath = "dinov2-small",
        image_size: int = 224,
        steps: int | None = None,
        lr: float | None = None,
        rho: float | None = None,
        alpha: float | None = None,
        seed: int = 0,
        device: str = "auto",
        precision: str = "auto",
        compile: str = "auto",
        max_memory: str | int | None = None,
        calibrate: bool = False,
        reject: float | None = None,
        keep_images: bool = False,
        pixel_range: str | Sequence[float] | None = None,
        bands: str | int | Sequence[int] | None = None,
    ) -> None:
        self.method = method
        self.backbone = backbone
        self.image_size = image_size
        self.steps = steps
        self.lr = lr
        self.rho = rho
        self.alpha = alpha
        self.seed = seed
        self.device = device
        self.precision = precision
        self.compile = compile
        self.max_memory = max_memory
        self.calibrate = calibrate
        self.reject = reject
        self.keep_images = keep_images
        self.pixel_range = pixel_range
        self.bands = bands

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn from images `X` and labels `y`, or from a folder, zip, list or dataset alone."""
        return self._fit_afresh(X, y, self._settings())

    def partial_fit(self, X: Any, y: Any = None, classes: Any = None) -> Self:
        """Add images and classes, or give known images other labels, as if all were fitted anew.

        `classes` is scikit-learn's convention, and is not needed.
        """
        if not hasattr(self, "classes_"):
            return self._fit_afresh(X, y, self._settings(keep_images=True))
        model = self._model
        require_kept(model)
        require_same_pixels(model, self.image_size, Decoding.of(self.pixel_range, self.bands))
        settings = self._settings(keep_images=True, backbone=model.backbone)
        return self._fit(updated_support(model, *self._read(X, y, model.classes)), settings)

    def save(self, path: StrPath, *, embed_backbone: bool | None = None) -> None:
        """Write one safetensors file. With `embed_backbone`, loading it needs no other.

        By default the backbone is embedded if it was in the file that this was loaded from.
        """
        model = self._fitted()
        if embed_backbone is None:
            embed_backbone = self._was_embedded
        training = {key: value for key, value in model.training.items() if key != "reject"}
        if self.reject is not None:
            model.require_classes(self.reject)
            training["reject"] = float(self.reject)
        model = replace(model, training=training, kept=model.kept if self.keep_images else None)
        save_model(model, Path(path), embed_backbone=embed_backbone)

    @classmethod
    def load(cls, path: StrPath, *, backbone: StrPath | None = None, device: str = "auto") -> Self:
        """Read a saved model. `backbone` says where its backbone is now, if that has moved."""
        choose_device(device)
        file = ModelFile.read(Path(path))
        if file.is_from_dg:
            raise InputError(f"{path} was made by `dg`, not `fit`. DGModel loads it.")
        model = file.model(backbone)
        name, reject = model.backbone.name, model.training.get("reject")
        classifier = cls(**stored_flags(model), backbone=name, reject=reject, device=device)
        classifier._was_embedded = file.has_backbone
        return classifier._adopt(model)

    def _settings(self, **changes: Any) -> FitSettings:
        require_share(self.reject)
        others = ("reject", "pixel_range", "bands")
        flags = {key: value for key, value in self.get_params().items() if key not in others}
        flags["calibrate"] = bool(self.calibrate) or self.reject is not None
        return FitSettings(**flags | changes)

    def _read(self, X: Any, y: Any, known: Sequence[Label] = ()) -> tuple[list[Any], list[Label]]:
        images, labels = images_and_labels(X, y, known)
        if not isinstance(images, list):  # A dataset's are shrunk as they come, to save memory.
            decoding = Decoding.of(self.pixel_range, self.bands)
            images = list(read_pixels(images, self.image_size, decoding))
        return images, as_labels(labels)

    def _fit_afresh(self, X: Any, y: Any, settings: FitSettings) -> Self:
        decoding = Decoding.of(self.pixel_range, self.bands)
        return self._fit(
            SupportSet.of(*self._read(X, y), self.image_size, decoding=decoding), settings
        )

    def _fit(self, support: SupportSet, settings: FitSettings) -> Self:
        fitter = Fitter(support, settings)
        for warning in fitter.review.warnings():
            logger.warning(warning)
        if fitter.reason:
            logger.info("Method: %s, because %s.", fitter.method_name, fitter.reason)
        return self._adopt(fitter.fit())

    def _adopt(self, model: Model) -> Self:
        self.method_: str = model.training["method"]
        return super()._adopt(model)

    def _fitted(self) -> Model:
        check_is_fitted(self)
        return self._model

    def _predictor(self) -> Predictor:
        return Predictor(self._fitted(), choose_device(self.device))
