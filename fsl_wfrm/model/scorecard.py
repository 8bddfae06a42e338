"""How well a model does on labelled images."""

import logging
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fsl_wfrm.errors import InputError, quoted
from fsl_wfrm.images.labelled import Label
from fsl_wfrm.images.likeness import Hashes, group_images, image_digest, join, thumbnail
from fsl_wfrm.images.names import class_key
from fsl_wfrm.images.pixels import Pixels
from fsl_wfrm.model.estimate import Estimate
from fsl_wfrm.model.predict import Description, Floats, Prediction
from fsl_wfrm.report.tables import Table, csv_line, figure

if TYPE_CHECKING:
    from fsl_wfrm.model.model import Model

logger = logging.getLogger(__name__)

BINS = 10
_WIDEST_MATRIX = 20
_NAMED = 10


def class_indices(
    labels: Sequence[Label], classes: Sequence[Label], *, strict: bool = True
) -> list[int]:
    """A folder's name is text, so a number and its text stand for the same class.

    Unless `strict`, an unknown label is warned of, and has the index -1.
    """
    exact = {name: index for index, name in enumerate(classes)}
    spelled = {class_key(name): index for index, name in enumerate(classes)}
    indices = [exact.get(label, spelled.get(class_key(label), -1)) for label in labels]
    if unknown := sorted({str(label) for label, i in zip(labels, indices, strict=True) if i < 0}):
        problem = f"The model does not know {_some(unknown)}. Its classes are {_some(classes)}."
        if strict:
            raise InputError(
                f"{problem} Rename or remove those images, or teach it the class with "
                "`fit --update`."
            )
        logger.warning("%s Those images count as wrong.", problem)
    return indices


def reliability(confidences: Iterable[float], hits: Iterable[bool]) -> NDArray[np.float64]:
    """[BINS, 3]: the images in each equal bin, their summed confidence, and how many are right."""
    confidence, right = np.fromiter(confidences, float), np.fromiter(hits, float)
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    return np.stack([np.bincount(bins, w, BINS) for w in (None, confidence, right)], axis=1)


def calibration_error(bins: NDArray[np.float64]) -> float:
    """The gap between confidence and accuracy in each bin, averaged over the images."""
    return float(np.abs(bins[:, 1] - bins[:, 2]).sum() / bins[:, 0].sum())


class _Scored(NamedTuple):
    truth: int
    is_right: bool
    confidence: float
    digest: str
    small: Pixels | None
    group: str | None


class Scorecard:
    """Tallies predictions against the truth, without the images that the model learned from.

    Unless `is_grouped`, it looks for no near-copies, of those images or of each other.
    """

    def __init__(
        self, model: Description, *, is_grouped: bool = True, keep_features: bool = False
    ) -> None:
        self.model, way = model, len(model.classes)
        self.confusion = np.zeros((way, way), int)
        self.learned: list[str] = []
        self.near_copies: list[str] = []
        """Like `learned`, the names of images that were left out."""
        self._digests, self._hashes = model.support_digests(), Hashes(model.support_hashes())
        self._is_grouped = is_grouped
        self._rows: list[_Scored] = []
        self._outputs: list[tuple[Floats, Floats]] | None = [] if keep_features else None

    def add(self, prediction: Prediction, truth: int, group: str | None = None) -> bool:
        """Whether the image counts."""
        digest = image_digest(prediction.pixels)
        if digest in self._digests:
            self.learned.append(prediction.name)
            return False
        small = thumbnail(prediction.pixels) if self._is_grouped else None
        if small is not None and self._hashes.has_near_copy(small):
            self.near_copies.append(prediction.name)
            return False
        ((guess, confidence),) = prediction.best(1)
        self.confusion[truth, guess] += 1
        self._rows.append(_Scored(truth, guess == truth, confidence, digest, small, group))
        if self._outputs is not None:
            self._outputs.append((prediction.outputs["logits"], prediction.outputs["features"]))
        return True

    @cached_property
    def groups(self) -> NDArray[np.int_]:
        """Of the images that count, once all have been added."""
        if not self._rows:
            raise InputError(
                f"The model learned from all {len(self.learned + self.near_copies)} of these "
                "images, or from near-copies of them, so they say nothing about it. Give images "
                "of other objects, or add --groups none if these are no copies."
            )
        truths, _, _, digests, thumbnails, given = zip(*self._rows, strict=True)
        if self._is_grouped:
            return group_images(digests, thumbnails, truths, given)
        return join(len(digests), digests)

    def estimate(self) -> Estimate:
        return Estimate.of([row.is_right for row in self._rows], self.groups)

    def warnings(self) -> list[str]:
        kinds = {"in the support set": self.learned, "near-copies of its images": self.near_copies}
        return [
            f"Left out {len(names)} image(s) that were {kind}, and would flatter the model: "
            f"{_some(names)}."
            for kind, names in kinds.items()
            if names
        ]

    def bins(self) -> NDArray[np.float64]:
        return reliability((r.confidence for r in self._rows), (r.is_right for r in self._rows))

    def summary(self) -> dict[str, Any]:
        """What `score --format json` prints. A share of no images is None."""
        counts, estimate = self.confusion, self.estimate()
        classes = [
            {
                "label": label,
                "images": int(counts[index].sum()),
                "precision": _percent(counts[index, index], counts[:, index].sum()),
                "recall": _percent(counts[index, index], counts[index].sum()),
            }
            for index, label in enumerate(self.model.classes)
        ]
        return {
            "images": estimate.images,
            "groups": estimate.groups,
            "accuracy": _percent(counts.trace(), estimate.images),
            "accuracy_interval": list(estimate.interval),
            "calibration_error": calibration_error(self.bins()),
            "in_support_set": len(self.learned) if self._digests else None,
            "near_copies": len(self.near_copies) if self.model.support_hashes() else None,
            "classes": classes,
            "confusion": counts.tolist(),
        }

    def headline(self) -> list[str]:
        states = {
            True: " (the model is calibrated)",
            False: " (the model is not calibrated)",
            None: "",
        }
        state = states[self.model.is_calibrated]
        return [
            f"Accuracy: {self.estimate()}",
            f"Calibration error: {calibration_error(self.bins()):.3f}{state}",
        ]

    def by_class(self) -> Table:
        rows = [
            [str(row["label"]), str(row["images"])]
            + [figure(row[key], style=".1f") for key in ("precision", "recall")]
            for row in self.summary()["classes"]
        ]
        return Table("Classes", [["Class", "Images", "Precision (%)", "Recall (%)"], *rows])

    def confusions(self) -> Table:
        """The matrix, or its largest mistakes if it is too wide for a terminal."""
        names, counts = list(map(str, self.model.classes)), self.confusion
        if len(names) <= _WIDEST_MATRIX:
            rows = [[f"{i + 1} {name}", *map(str, counts[i])] for i, name in enumerate(names)]
            header = ["True class", *(str(i + 1) for i in range(len(names)))]
            return Table("Confusion: what each class was taken for", [header, *rows])
        wrong = [(-counts[t, g], t, g) for t, g in np.argwhere(counts) if t != g]
        rows = [[names[t], names[g], str(-n)] for n, t, g in sorted(wrong)[:_WIDEST_MATRIX]]
        return Table("Commonest mistakes", [["True class", "Taken for", "Images"], *rows], 2)

    def as_text(self) -> str:
        tables = self.by_class().as_text(), self.confusions().as_text()
        return "\n\n".join(["\n".join(self.headline()), *tables])

    def as_csv(self) -> str:
        """A row for each class, which ends with its row of the confusion matrix."""
        classes = self.summary()["classes"]
        header = [*classes[0], *(f"taken_for_{label}" for label in self.model.classes)]
        rows = zip(classes, self.confusion.tolist(), strict=True)
        return "\n".join(map(csv_line, [header, *([*a.values(), *b] for a, b in rows)]))

    def calibrated(self, model: "Model") -> "Model":
        """The model, calibrated on the distinct images here that it had not learned from."""
        from fsl_wfrm.model.recalibration import recalibrated

        assert self._outputs is not None
        groups = self.groups
        rows = np.unique([row.digest for row in self._rows], return_index=True)[1]
        logits, features = (np.array(column)[rows] for column in zip(*self._outputs, strict=True))
        truths = np.array([row.truth for row in self._rows])
        return recalibrated(model, logits, features, truths[rows], groups[rows])


def _percent(part: Any, whole: Any) -> float | None:
    return 100 * int(part) / int(whole) if whole else None


def _some(names: Sequence[object]) -> str:
    rest = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return quoted(names[:_NAMED]) + rest
