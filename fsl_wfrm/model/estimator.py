"""The Python methods of a model, whether `fit`, `dg` or `export` made it. It imports no torch."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from fsl_wfrm.errors import InputError, first_line, require_choice
from fsl_wfrm.images.datasets import images_of, labelled_images
from fsl_wfrm.images.labelled import Label, read_labelled
from fsl_wfrm.images.names import group_named, one_spelling
from fsl_wfrm.model.agreement import Agreement
from fsl_wfrm.model.answers import Answers
from fsl_wfrm.model.predict import Description, Floats, Prediction, Runner, predict_all
from fsl_wfrm.model.scorecard import Scorecard, class_indices
from fsl_wfrm.runtime.arguments import StrPath
from fsl_wfrm.settings import GROUPINGS

if TYPE_CHECKING:
    from fsl_wfrm.model.model import Model, Predictor

logger = logging.getLogger(__name__)


class Classifier:
    """Images are paths, PIL images, arrays, tensors, a Dataset, a DataLoader, a folder or a zip.

    One image alone counts as a list of one.
    """

    classes_: NDArray[Any]
    """The model's classes, and any that `partial_fit` was told of and has no image of yet."""
    reject: float | None

    def predict(self, X: Any) -> NDArray[Any]:
        """The most likely label of each image, or None for one that `reject` turns away."""
        model = self._fitted()
        model.require_classes(self.reject)
        choices = [row.choice(self.reject) for row in self._predictions(X)]
        if self.reject is None:
            return np.array(model.classes).take(np.array(choices, int))
        return Answers.of(choices, model.classes)

    def predict_proba(self, X: Any) -> Floats:
        """[images, classes], in the order of `classes_`."""
        return self._by_class("probabilities", X, unlearned=0)

    def score_samples(self, X: Any) -> Floats:
        """[images]: the familiarity, from 0 to 1, that is compared with `reject`."""
        self._fitted().require_calibration()
        return self._output("familiarity", X)

    def transform(self, X: Any) -> Floats:
        """[images, width]: the backbone's features, as the model has adapted them."""
        self._require_features()
        if not len(features := self._output("features", X)):
            raise InputError("Give at least one image.")
        return features

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The share that `predict` gets right. `X` may hold the labels, as in `fit`.

        `sample_weight` has a weight for each image.
        """
        model = self._fitted()
        model.require_classes(self.reject)
        if y is None:
            pairs = self._labelled(X, y)
            hits = [row.choice(self.reject) == truth for row, truth in pairs]
        else:  # A fold of cross-validation may well have a class that was not learned.
            truths = class_indices(as_labels(y), model.classes, strict=False)
            guesses = [row.choice(self.reject) for row in self._predictions(X)]
            _require_as_many(len(guesses), len(truths))
            hits = [guess == truth for guess, truth in zip(guesses, truths, strict=True)]
        return float(np.average(hits, weights=sample_weight))

    def _fitted(self) -> Description:
        raise NotImplementedError

    def _predictor(self) -> Runner:
        raise NotImplementedError

    def _require_features(self) -> None:
        """Only an ONNX file can lack them."""

    def _predictions(self, images: Any) -> Iterator[Prediction]:
        return predict_all(self._predictor(), images_of(images))

    def _output(self, name: str, images: Any) -> Floats:
        return np.array([row.outputs[name] for row in self._predictions(images)], np.float32)

    def _by_class(self, name: str, images: Any, unlearned: float) -> Floats:
        """An output with a column for each of `classes_`."""
        model = self._fitted()
        model.require_classes()
        rows = self._output(name, images).reshape(-1, len(model.classes))
        column_of = {label: column for column, label in enumerate(self.classes_.tolist())}
        table = np.full((len(rows), len(column_of)), unlearned, np.float32)
        table[:, [column_of[label] for label in model.classes]] = rows
        return table

    def _labelled(self, X: Any, y: Any) -> Iterator[tuple[Prediction, int]]:
        """Each prediction, with the index of its true class."""
        classes = self._fitted().classes
        images, labels = images_and_labels(X, y, classes)
        indices = class_indices(labels, classes)
        for row in predict_all(self._predictor(), images):
            indices += class_indices(labels[len(indices) :], classes)
            yield row, indices[row.position]
        if not labels:
            raise InputError("Give at least one image.")


class Estimator(Classifier):
    """With what only a model in torch can do."""

    _model: "Model"

    def decision_function(self, X: Any) -> Floats:
        """[images, classes] logits. For two classes, [images]: the second's less the first's."""
        logits = self._by_class("logits", X, unlearned=float(np.finfo(np.float32).min))
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        """The names of `transform`'s columns, after scikit-learn's convention."""
        prefix = type(self).__name__.lower()
        return np.array([f"{prefix}{index}" for index in range(self._predictor().width)], object)

    def calibrate_on(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Calibrate on labelled images that the model has not learned from.

        `groups` names each image's object, or is "folders" or "none", as in `fit`.
        """
        model, grouping = self._fitted(), groups if isinstance(groups, str) else "auto"
        model.require_classes()
        require_choice("groups", grouping, GROUPINGS)
        given = None if groups is None or isinstance(groups, str) else as_groups(groups)
        by_folder = grouping == "folders"
        if y is None and isinstance(X, str | os.PathLike):
            if given is not None:
                raise InputError(
                    'With a path, give groups="folders", or a list with a column called "group".'
                )
            X, y, given = read_labelled(Path(X), known=model.classes, folder_groups=by_folder)
        elif by_folder:
            raise InputError('groups="folders" needs a path as `X`, and no labels.')
        elif given is not None and y is None:
            images_of(X)  # Refuses a loader that shuffles, whose order the groups cannot follow.
        card, count = Scorecard(model, is_grouped=grouping != "none", keep_features=True), 0
        names = iter(given or ())
        for prediction, truth in self._labelled(X, y):
            card.add(prediction, truth, next(names, None))
            count += 1
        if given is not None and len(given) != count:
            raise InputError(f"There are {count} images but {len(given)} groups.")
        for warning in card.warnings():
            logger.warning(warning)
        return self._adopt(card.calibrated(model))

    def export(
        self, path: StrPath, *, features: bool = False, int8: bool = False, check: Any = None
    ) -> Agreement | None:
        """Write one ONNX file. `features` and `reject` each add outputs after the first.

        The result says how it agrees with this model on the images to `check`, or else, with
        `int8`, on any that were kept.
        """
        from fsl_wfrm.model.export import export_onnx

        return export_onnx(
            self._fitted(),
            Path(path),
            features=features,
            reject=self.reject,
            int8=int8,
            check=None if check is None else images_of(check),
        )

    def _fitted(self) -> "Model":
        return self._model

    def _predictor(self) -> "Predictor":
        raise NotImplementedError

    def _adopt(self, model: "Model") -> Self:
        self._model, self.classes_ = model, np.array(model.classes)
        return self

    def _with_reject(self) -> "Model":
        """The model as it is saved, with the `reject` that is set now."""
        model = self._fitted()
        training = {key: value for key, value in model.training.items() if key != "reject"}
        if self.reject is not None:
            model.require_classes(self.reject)
            training["reject"] = float(self.reject)
        return replace(model, training=training)


def images_and_labels(
    X: Any, y: Any, known: Iterable[Label] = ()
) -> tuple[Iterable[Any], list[Label]]:
    """From both, or from a path or a dataset alone. A dataset's labels arrive with its images."""
    labels: list[Label] = []
    if y is None and isinstance(X, str | os.PathLike):
        files, names, _ = read_labelled(Path(X), known=known)
        return files, list(names)
    if y is None:
        return labelled_images(X, labels), labels
    images, labels = list(images_of(X)), one_spelling(as_labels(y), known)
    _require_as_many(len(images), len(labels))
    return images, labels


def as_labels(y: Any) -> list[Label]:
    from sklearn.utils.validation import column_or_1d  # Slow to import.

    if hasattr(y, "numpy"):
        y = y.numpy(force=True)
    # NumPy would quietly turn a mixture, or a missing label among strings, into strings.
    if len({isinstance(label, str) for label in np.asarray(y, dtype=object).flat}) > 1:
        raise InputError("Labels must be all strings or all whole numbers, with none missing.")
    try:
        labels = column_or_1d(np.array(np.asarray(y).tolist()), warn=True)
        if labels.dtype.kind not in "Ubiuf" or (labels.dtype.kind == "f" and (labels % 1).any()):
            raise ValueError("some are fractions, missing, or other objects")
    except (ValueError, TypeError) as error:
        raise InputError(
            f"Give one string or whole number for each image. ({first_line(error)})"
        ) from error
    return list(labels.tolist())


def as_groups(groups: Any) -> list[str | None]:
    """Missing values, as None, NaN or pandas has them, stand for no group."""
    values = np.asarray(groups.cpu() if hasattr(groups, "cpu") else groups, dtype=object)
    if values.ndim != 1:
        raise InputError("Give one group for each image, as a string or a number.")
    return [group_named(str(value).removesuffix(".0")) for value in values]


def _require_as_many(images: int, labels: int) -> None:
    if images != labels:
        raise InputError(f"There are {images} images but {labels} labels.")
    if not images:
        raise InputError("Give at least one image.")
