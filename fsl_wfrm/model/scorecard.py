"""How well a model does on labelled images."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fsl_wfrm.errors import InputError, quoted
from fsl_wfrm.images.labelled import Label
from fsl_wfrm.images.likeness import image_digest
from fsl_wfrm.images.names import class_key
from fsl_wfrm.model.predict import Description, Floats, Prediction
from fsl_wfrm.report.tables import Table, csv_line, figure
from fsl_wfrm.results.statistics import wilson_interval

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


class Scorecard:
    """Tallies predictions against the truth, one at a time."""

    def __init__(self, model: Description, *, keep_features: bool = False) -> None:
        self.model, way = model, len(model.classes)
        self.confusion = np.zeros((way, way), int)
        self.learned: list[str] = []
        """The names of images that were in the support set."""
        self._support = model.support_digests()
        self._guesses: list[tuple[float, bool]] = []
        self._kept: dict[str, tuple[Floats, Floats, int]] | None = {} if keep_features else None

    def add(self, prediction: Prediction, truth: int) -> None:
        ((guess, confidence),) = prediction.best(1)
        self.confusion[truth, guess] += 1
        self._guesses.append((confidence, guess == truth))
        if (digest := image_digest(prediction.pixels)) in self._support:
            self.learned.append(prediction.name)
        elif self._kept is not None:
            self._kept[digest] = prediction.outputs["logits"], prediction.outputs["features"], truth

    def warnings(self) -> list[str]:
        if not self.learned:
            return []
        return [
            f"{len(self.learned)} of the {len(self._guesses)} images were in the support set, "
            f"which flatters the model: {_some(self.learned)}."
        ]

    def bins(self) -> NDArray[np.float64]:
        return reliability((c for c, _ in self._guesses), (hit for _, hit in self._guesses))

    def summary(self) -> dict[str, Any]:
        """What `score --format json` prints. A share of no images is None."""
        counts, total = self.confusion, len(self._guesses)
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
            "images": total,
            "accuracy": _percent(counts.trace(), total),
            "accuracy_interval": [100 * end for end in wilson_interval(int(counts.trace()), total)],
            "calibration_error": calibration_error(self.bins()),
            "in_support_set": len(self.learned) if self._support else None,
            "classes": classes,
            "confusion": counts.tolist(),
        }

    def headline(self) -> list[str]:
        summary = self.summary()
        low, high = summary["accuracy_interval"]
        states = {
            True: " (the model is calibrated)",
            False: " (the model is not calibrated)",
            None: "",
        }
        state = states[self.model.is_calibrated]
        return [
            f"Accuracy: {summary['accuracy']:.1f}% ({self.confusion.trace()} of "
            f"{summary['images']} images; 95% interval {low:.1f}% to {high:.1f}%)",
            f"Calibration error: {summary['calibration_error']:.3f}{state}",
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
        import torch

        from fsl_wfrm.model.calibration import (
            Calibration,
            HeldOut,
            class_directions,
            left_out_nearness,
        )

        rows = list((self._kept or {}).values())
        counts = np.bincount([truth for *_, truth in rows], minlength=len(model.classes))
        if few := [name for name, n in zip(model.classes, counts, strict=True) if n < 2]:
            raise InputError(
                "Calibrating needs two or more different images of each class, from outside the "
                f"support set. Add some of {_some(few)}."
            )
        logits, features, labels = (torch.from_numpy(np.array(c)) for c in zip(*rows, strict=True))
        if model.calibration:
            logits = logits * model.calibration.temperature
        nearness = left_out_nearness(features, labels, torch.arange(len(labels)))
        means = class_directions(features, labels, len(model.classes))
        return replace(model, calibration=Calibration.fit(HeldOut(logits, nearness, labels), means))


def _percent(part: Any, whole: Any) -> float | None:
    return 100 * int(part) / int(whole) if whole else None


def _some(names: Sequence[object]) -> str:
    rest = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return quoted(names[:_NAMED]) + rest
