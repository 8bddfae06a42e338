"""The Python methods that a model has whether `fit` or `dg` made it."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fsl_wfrm.errors import InputError, first_line
from fsl_wfrm.images.datasets import images_of, labelled_images, read_labelled
from fsl_wfrm.images.labelled import Label
from fsl_wfrm.model.export import export_onnx
from fsl_wfrm.model.model import Model, Predictor
from fsl_wfrm.model.predict import Floats, Prediction, predict_all
from fsl_wfrm.model.scorecard import Scorecard, class_indices
from fsl_wfrm.runtime.arguments import StrPath


class Estimator:
    """Images are paths, PIL images, arrays, tensors, a Dataset, a DataLoader, a folder or a zip.

    One image alone counts as a list of one.
    """

    classes_: NDArray[Any]
    reject: float | None
    _model: Model

    def predict(self, X: Any) -> NDArray[Any]:
        """The most likely label of each image, or None for one that `reject` turns away."""
        self._fitted().require_classes(self.reject)
        choices = [row.choice(self.reject) for row in self._predictions(X)]
        if self.reject is None:
            return self.classes_.take(np.array(choices, int))
        return np.array([None if i is None else self._model.classes[i] for i in choices], object)

    def predict_proba(self, X: Any) -> Floats:
        """[images, classes], in the order of `classes_`."""
        self._fitted().require_classes()
        return self._output("probabilities", X).reshape(-1, len(self.classes_))

    def decision_function(self, X: Any) -> Floats:
        """[images, classes] logits. For two classes, [images]: the second's less the first's."""
        self._fitted().require_classes()
        logits = self._output("logits", X).reshape(-1, len(self.classes_))
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def score_samples(self, X: Any) -> Floats:
        """[images]: the familiarity, from 0 to 1, that is compared with `reject`."""
        self._fitted().require_calibration()
        return self._output("familiarity", X)

    def transform(self, X: Any) -> Floats:
        """[images, width]: the backbone's features, as the model has adapted them."""
        if not len(features := self._output("features", X)):
            raise InputError("Give at least one image.")
        return features

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The share that `predict` gets right. `X` may hold the labels, as in `fit`."""
        self._fitted().require_classes(self.reject)
        if y is None:
            pairs = self._labelled(X, y)
            hits = [row.choice(self.reject) == truth for row, truth in pairs]
        else:  # A fold of cross-validation may well have a class that was not learned.
            truths = class_indices(as_labels(y), self._model.classes, strict=False)
            guesses = [row.choice(self.reject) for row in self._predictions(X)]
            _require_as_many(len(guesses), len(truths))
            hits = [guess == truth for guess, truth in zip(guesses, truths, strict=True)]
        return float(np.average(hits, weights=sample_weight))

    def calibrate_on(self, X: Any, y: Any = None) -> Self:
        """Calibrate on labelled images that the model has not learned from."""
        self._fitted().require_classes()
        card = Scorecard(self._model, keep_features=True)
        for prediction, truth in self._labelled(X, y):
            card.add(prediction, truth)
        return self._adopt(card.calibrated())

    def export(self, path: StrPath, *, features: bool = False) -> None:
        """Write one ONNX file. `features` and `reject` each add outputs after the first."""
        export_onnx(self._fitted(), Path(path), features=features, reject=self.reject)

    def _fitted(self) -> Model:
        return self._model

    def _predictor(self) -> Predictor:
        raise NotImplementedError

    def _adopt(self, model: Model) -> Self:
        self._model, self.classes_ = model, np.array(model.classes)
        return self

    def _predictions(self, images: Any) -> Iterator[Prediction]:
        return predict_all(self._predictor(), images_of(images))

    def _output(self, name: str, images: Any) -> Floats:
        return np.array([row.outputs[name] for row in self._predictions(images)], np.float32)

    def _labelled(self, X: Any, y: Any) -> Iterator[tuple[Prediction, int]]:
        """Each prediction, with the index of its true class."""
        images, labels = images_and_labels(X, y, self._model.classes)
        indices = class_indices(labels, self._model.classes)
        for row in predict_all(self._predictor(), images):
            indices += class_indices(labels[len(indices) :], self._model.classes)
            yield row, indices[row.position]
        if not labels:
            raise InputError("Give at least one image.")


def images_and_labels(
    X: Any, y: Any, known: Iterable[Label] = ()
) -> tuple[Iterable[Any], list[Label]]:
    """From both, or from a path or a dataset alone. A dataset's labels arrive with its images."""
    labels: list[Label] = []
    if y is None and isinstance(X, str | os.PathLike):
        return read_labelled(Path(X), known)
    if y is None:
        return labelled_images(X, labels), labels
    images, labels = list(images_of(X)), as_labels(y)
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


def _require_as_many(images: int, labels: int) -> None:
    if images != labels:
        raise InputError(f"There are {images} images but {labels} labels.")
    if not images:
        raise InputError("Give at least one image.")
