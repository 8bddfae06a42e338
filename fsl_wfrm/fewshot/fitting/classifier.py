"""A few-shot classifier with scikit-learn's conventions."""

import logging
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from fsl_wfrm.errors import InputError, quoted, require_share
from fsl_wfrm.fewshot.fitting.fitter import Fitter
from fsl_wfrm.fewshot.fitting.flags import FitSettings
from fsl_wfrm.fewshot.fitting.updating import require_nothing_lost, stored_flags
from fsl_wfrm.fewshot.labelling.suggest import blank_model, suggest
from fsl_wfrm.fewshot.methods.method import Method
from fsl_wfrm.images.datasets import images_of
from fsl_wfrm.images.labelled import Label
from fsl_wfrm.images.names import one_spelling
from fsl_wfrm.images.options import Decoding
from fsl_wfrm.images.pixels import shrunk
from fsl_wfrm.inspection.explain import heat
from fsl_wfrm.model.estimator import Estimator, as_groups, as_labels, images_and_labels
from fsl_wfrm.model.file import ModelFile, save_model
from fsl_wfrm.model.model import Model, Predictor
from fsl_wfrm.model.predict import Floats, predict_all
from fsl_wfrm.runtime.arguments import StrPath
from fsl_wfrm.runtime.atomic import taking_turns
from fsl_wfrm.runtime.devices import choose_device
from fsl_wfrm.settings import BACKBONE, OtherNames, Prompts, gather

logger = logging.getLogger(__name__)

Columns = str | Sequence[str | int] | None


class FewShotClassifier(Estimator, ClassifierMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Learns classes from a few images of each, as `fsl-wfrm fit` does.

    `X` holds images: paths, bytes, PIL images, arrays with channels last or tensors with channels
    first, in uint8 or as floats from 0 to 1. They may differ in size, and may come in a Dataset, a
    DataLoader, a folder or a zip. `y` holds their labels, which are strings or whole numbers.

    Args:
        method: A name of `evaluate`, a `Method`, or "auto", which is `instant` unless fine-tuning
            proves better.
        backbone: An alias, a timm name, a Hugging Face repository or a local path.
        image_size: Pixels a side. By default the backbone's own if that is fixed, or else 224.
        prompt: A sentence with {} for a class's name, or several, for a CLIP or a SigLIP.
        names: Other words for the classes, as a dictionary or a CSV file.
        time_limit: The seconds that "auto" may spend on fine-tuning. By default 600 on a GPU, and
            otherwise 0.
        steps: Fine-tuning steps. This and the next three default to the method's own.
        lr: The learning rate.
        rho: The perturbation's radius.
        alpha: The weight of the perturbed loss.
        seed: Fixes everything that is drawn at random.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "auto", "fp32", "bf16" or "fp16".
        compile: Whether to compile a ViT's block: "auto", "on" or "off".
        max_memory: A budget in bytes, or such as "4GB". By default, what is free.
        calibrate: Cross-validate and calibrate a trained method. "auto" and "instant" always are.
        reject: The share of known images that `predict` may answer with None, so as to turn away
            unfamiliar ones. It implies `calibrate`.
        keep_images: Keep the support images, in a saved file too, for `partial_fit`.
        pixel_range: The values of black and white, such as (0, 1023).
        bands: The bands to use, counted from 1, such as (4, 3, 2).

    Attributes:
        classes_: The sorted labels, in the order of `predict_proba`'s columns.
        method_: The method that was fitted, which "auto" chose if it was asked to. It is
            "custom" for a `Method` of your own.
        held_out_: Its accuracy on groups that were held out, as `fit --format json` gives it, or
            None if that was not measured.
        suspects_: The images that may be mislabelled, worst first. Each has its `path`, `label`
            and `looks_like`, and its `position` in `X`, which is None for an earlier image. A file
            does not keep them, so this is None after `load`.
    """

    _was_embedded = False
    _declared: tuple[Label, ...] = ()

    def __init__(
        self,
        method: str | Method = "auto",
        *,
        backbone: StrPath = BACKBONE,
        image_size: int | None = None,
        prompt: Prompts = None,
        names: OtherNames = None,
        time_limit: float | None = None,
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
        self.prompt = prompt
        self.names = names
        self.time_limit = time_limit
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

    def fit(self, X: Any, y: Any = None, groups: Any = None, *, columns: Columns = None) -> Self:
        """Learn from images `X` and labels `y`, or from a folder, zip, list or dataset alone.

        `groups` names each image's object, or None where that is unknown. It may also be "folders"
        or "none", as the flag is. `columns` are those of a list.
        """
        return self._learn(Fitter(self._settings(groups)), X, y, groups, columns)

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        classes: Any = None,
        groups: Any = None,
        *,
        columns: Columns = None,
        recalibrate: bool = False,
    ) -> Self:
        """Add images and classes, or give known images other labels, as if all were fitted anew.

        `classes`, if given, are all that there will ever be. `recalibrate` lets the update replace
        a calibration from `calibrate_on`. `groups` and `columns` are as in `fit`.
        """
        settings = replace(self._settings(groups), keep_images=True)
        if not hasattr(self, "classes_"):
            fitter = Fitter(settings)
        else:
            if groups is None and self._model.kept:
                settings = replace(settings, groups=self._model.kept.flags.get("groups", "auto"))
            fitter = Fitter.updating(self._model, settings, recalibrate=recalibrate)
        declared = self._declared
        if classes is not None:
            declared = tuple(sorted(set(one_spelling(as_labels(classes), fitter.known_classes))))
        return self._learn(fitter, X, y, groups, columns, declared)

    def transform(self, X: Any) -> Floats:
        """[images, width]: the backbone's features, as the model has adapted them."""
        return super().transform(X)  # `set_output` wraps only a class's own methods.

    def explain(self, X: Any) -> Floats:
        """[images, rows, columns] heat maps: how much each part of an image backs its label."""
        predictor = self._predictor()
        rows = predict_all(predictor, images_of(X))
        return np.array([heat(predictor, row.pixels) for row in rows], np.float32)

    def suggest(self, X: Any, count: int = 20) -> list[int]:
        """Positions in `X` of the `count` images most worth labelling, best first. Needs no fit."""
        images = list(images_of(X))
        if hasattr(self, "classes_"):
            model = self._model
        else:
            decoding = Decoding.of(self.pixel_range, self.bands)
            model = blank_model(images, self.backbone, self.image_size, decoding)
        return suggest(model, images, count, choose_device(self.device))

    def save(
        self, path: StrPath, *, embed_backbone: bool | None = None, overwrite: bool = False
    ) -> None:
        """Write one safetensors file. With `embed_backbone`, loading it needs no other.

        By default the backbone is embedded if it was in the file that this was loaded from. Only
        with `overwrite` is a file replaced whose kept images this model has not learned from.
        """
        model, path = self._with_reject(), Path(path)
        if embed_backbone is None:
            embed_backbone = self._was_embedded
        if model.kept and not self.keep_images:
            logger.warning(
                "%s is saved without the images, so it cannot be updated once loaded. To keep "
                "them, call set_params(keep_images=True) and save again.",
                path,
            )
            model = replace(model, kept=None)
        with taking_turns(path):
            if not overwrite:
                require_nothing_lost(path, model.support_digests())
            save_model(model, path, embed_backbone=embed_backbone)

    @classmethod
    def load(cls, path: StrPath, *, backbone: StrPath | None = None, device: str = "auto") -> Self:
        """Read a saved model, to run on `device`. Give `backbone` if that has moved."""
        choose_device(device)
        file = ModelFile.read(Path(path))
        if file.is_from_dg:
            raise InputError(f"{path} was made by `dg`, not `fit`. DGModel loads it.")
        model = file.model(backbone)
        flags = stored_flags(model)
        flags.update(backbone=model.backbone.name, reject=model.reject)
        flags.pop("groups", None)
        flags.pop("validate", None)
        classifier = cls(**flags, device=device)
        classifier._was_embedded, classifier.suspects_ = file.has_backbone, None
        return classifier._adopt(model)

    def _settings(self, groups: Any) -> FitSettings:
        require_share(self.reject)
        flags = self.get_params() | {"groups": groups if isinstance(groups, str) else "auto"}
        flags["calibrate"] = bool(self.calibrate) or self.reject is not None
        return gather(FitSettings, flags)

    def _learn(
        self,
        fitter: Fitter,
        X: Any,
        y: Any,
        groups: Any,
        columns: Columns,
        declared: tuple[Label, ...] = (),
    ) -> Self:
        images, labels, given = _read(fitter, X, y, groups, columns)
        support = fitter.read(images, labels, given)
        if declared and (others := [c for c in support.classes if c not in declared]):
            raise InputError(f"{quoted(others)} are not among `classes`. Add them to it.")
        start = fitter.start(support)
        for warning in start.warnings():
            logger.warning(warning)
        logger.info(support.describe_groups())
        model, reason = fitter.finish(start)
        if reason:
            logger.info("Method: %s, because %s.", model.training["method"], reason)
        self.suspects_: list[dict[str, Any]] | None = [
            asdict(suspect) | ({} if suspect.position < len(images) else {"position": None})
            for suspect in start.suspects
        ]
        self._declared = declared
        return self._adopt(model)

    def _adopt(self, model: Model) -> Self:
        super()._adopt(model)
        self.method_: str = model.training["method"]
        self.held_out_: dict[str, Any] | None = model.training.get("held_out")
        if self._declared:
            self.classes_ = np.array(self._declared)
        return self

    def _fitted(self) -> Model:
        check_is_fitted(self)
        return self._model

    def _predictor(self) -> Predictor:
        return Predictor(self._fitted(), choose_device(self.device))


def _read(
    fitter: Fitter, X: Any, y: Any, groups: Any, columns: Columns
) -> tuple[Sequence[Any], Sequence[Label], Sequence[str | None] | None]:
    """The images, their labels, and the groups that were given."""
    is_listed = groups is not None and not isinstance(groups, str)
    if y is None and isinstance(X, str | os.PathLike):
        if is_listed:
            raise InputError(
                'With a path, give groups="folders", or a list that has a column called "group".'
            )
        return fitter.find(Path(X), columns)
    if columns is not None or (isinstance(groups, str) and groups == "folders"):
        raise InputError('`columns` and groups="folders" need a path as `X`, and no labels.')
    if is_listed and y is None:
        images_of(X)  # Refuses a loader that shuffles, whose order the groups cannot follow.
    images, labels = images_and_labels(X, y, fitter.known_classes)
    if not isinstance(images, list):  # A dataset's are shrunk as they come, to save memory.
        images = shrunk(images, fitter.image_size, fitter.decoding)
    labels = one_spelling(as_labels(labels), fitter.known_classes)
    return images, labels, as_groups(groups) if is_listed else None
