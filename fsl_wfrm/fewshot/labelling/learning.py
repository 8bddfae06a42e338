"""The two models of a project: a quick one for guesses, and the one that is saved."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fsl_wfrm.fewshot.fitting.review import Suspect
from fsl_wfrm.fewshot.labelling.pool import Pool
from fsl_wfrm.fewshot.methods.instant import Instant
from fsl_wfrm.images.pixels import Decoded
from fsl_wfrm.model.calibration import fit_temperature
from fsl_wfrm.model.model import Model, Predictor
from fsl_wfrm.model.predict import Prediction

_BATCH = 512
_NO_PIXELS = np.empty(0, np.uint8)


class Guess(NamedTuple):
    image: str
    label: str | None
    """None until two classes have labels."""
    probability: float | None
    """None until enough labels can be held out to tell how sure the model is."""


@dataclass(frozen=True)
class Guesses:
    """`instant`, fitted to sketches and applied to every encoded image. It takes milliseconds."""

    classes: list[str]
    logits: Tensor
    """[encoded, way]"""
    is_calibrated: bool

    @classmethod
    def fit(cls, sketches: Tensor, widths: Sequence[int], labels: Mapping[int, str]) -> Self | None:
        """From the labels of some rows, if they have two classes."""
        classes = sorted(set(labels.values()))
        if len(classes) < 2:
            return None
        rows = sorted(labels)
        truth = torch.tensor([classes.index(labels[row]) for row in rows])
        solution = Instant().fit(sketches[rows], widths, truth)
        logits = solution.readout().logits(sketches)
        held_out, their_logits = solution.held_out()
        is_calibrated = len(held_out) >= len(classes) + 2
        if is_calibrated:
            logits /= fit_temperature(
                their_logits, truth[held_out], torch.ones(len(held_out)).double()
            )
        return cls(classes, logits, is_calibrated)

    def of(self, image: str, row: int) -> Guess:
        probability, index = self.logits[row].softmax(dim=0).max(dim=0)
        return Guess(image, self.classes[index], float(probability) if self.is_calibrated else None)


@dataclass(frozen=True)
class Learned:
    """What `fit --method instant` gives for these labels, without encoding them again."""

    labels: Mapping[str, str]
    model: Model
    suspects: list[Suspect]

    @classmethod
    def fit(cls, pool: Pool, labels: Mapping[str, str]) -> Self:
        """From images that are encoded and can be read."""
        images = [Decoded(*own) for own in pool.pixels(list(labels)).items()]
        support = pool.fitter.read(images, list(labels.values()))
        with pool.encoder_lock:
            start = pool.fitter.start(support, pool.features(support.names))
            model, _ = pool.fitter.finish(start)
        return cls(labels, model, start.review.suspects)

    def predict(self, pool: Pool, names: Sequence[str]) -> Iterator[Prediction]:
        """What the command `predict` would give, from the features on disk."""
        predictor = Predictor(self.model)
        for start in range(0, len(names), _BATCH):
            batch = names[start : start + _BATCH]
            outputs = predictor.read(pool.fitter.frozen.tapped(pool.features(batch)))
            for index, name in enumerate(batch):
                own = {key: outputs[key][index].numpy() for key in ("logits", "probabilities")}
                yield Prediction(str(pool.path(name)), start + index, None, _NO_PIXELS, own)
