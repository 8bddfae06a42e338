"""The two models of a project: a quick one for guesses, and the one that is saved."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fsl_wfrm.fewshot.fitting.review import Suspect
from fsl_wfrm.fewshot.labelling.pool import Pool
from fsl_wfrm.fewshot.methods.instant import Instant
from fsl_wfrm.fewshot.methods.names import InstantWithNames
from fsl_wfrm.fewshot.methods.zeroshot import SCALE
from fsl_wfrm.images.pixels import Decoded
from fsl_wfrm.model.calibration import fit_temperature
from fsl_wfrm.model.model import Model, Predictor
from fsl_wfrm.model.predict import Prediction

_BATCH = 512
_NO_PIXELS = np.empty(0, np.uint8)


class Guess(NamedTuple):
    image: str
    label: str | None
    """None until two classes have labels, unless the backbone can read their names."""
    probability: float | None
    """None until enough labels can be held out to tell how sure the model is."""


@dataclass(frozen=True)
class Guesses:
    """`instant`, fitted to sketches and applied to every encoded image. It takes milliseconds.

    Class names, where the backbone reads them, count for as long as the labels bear them out.
    """

    classes: list[str]
    logits: Tensor
    """[encoded, way]"""
    is_calibrated: Tensor
    """[encoded]"""

    @classmethod
    def fit(
        cls,
        sketches: Tensor,
        widths: Sequence[int],
        labels: Mapping[int, str],
        names: Mapping[str, Tensor] | None = None,
    ) -> Self | None:
        """From the labels of some rows, and the embeddings of all the classes' names."""
        classes = sorted(set(labels.values()))
        if len(classes) < 2:
            return cls._by_names(sketches, names) if names else None
        rows = sorted(labels)
        truth = torch.tensor([classes.index(labels[row]) for row in rows])
        solution = Instant().fit(sketches[rows], widths, truth)
        if names:
            own = torch.stack([names[label] for label in classes])
            named = InstantWithNames().with_names(solution, sketches[rows], own)
            solution, names = (named, names) if named.is_helped() else (solution, None)
        logits = solution.readout().logits(sketches)
        held_out, their_logits = solution.held_out()
        is_calibrated = len(held_out) >= len(classes) + 2
        if is_calibrated:
            logits /= fit_temperature(
                their_logits, truth[held_out], torch.ones(len(held_out)).double()
            )
        learned = cls(classes, logits, torch.full((len(logits),), is_calibrated))
        return cls._by_names(sketches, names)._corrected(learned) if names else learned

    @classmethod
    def _by_names(cls, sketches: Tensor, names: Mapping[str, Tensor]) -> Self:
        embeddings = torch.stack(list(names.values()))
        logits = SCALE * sketches[:, : embeddings.shape[1]] @ embeddings.T
        return cls(list(names), logits, torch.zeros(len(logits), dtype=torch.bool))

    def _corrected(self, learned: Self) -> Self:
        """The guesses of `learned`, except where these name a class that has no label yet."""
        columns = torch.tensor([self.classes.index(label) for label in learned.classes])
        is_known = torch.isin(self.logits.argmax(dim=1), columns)
        logits = torch.full_like(self.logits, -math.inf).index_copy_(1, columns, learned.logits)
        logits[~is_known] = self.logits[~is_known]
        return type(self)(self.classes, logits, learned.is_calibrated & is_known)

    def of(self, image: str, row: int) -> Guess:
        probability, index = self.logits[row].softmax(dim=0).max(dim=0)
        sureness = float(probability) if self.is_calibrated[row] else None
        return Guess(image, self.classes[index], sureness)


@dataclass(frozen=True)
class Learned:
    """What `fit --time-limit 0` gives for these labels, without encoding them again."""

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
        return cls(labels, model, start.suspects)

    def predict(self, pool: Pool, names: Sequence[str]) -> Iterator[Prediction]:
        """What the command `predict` would give, from the features on disk."""
        predictor = Predictor(self.model)
        for start in range(0, len(names), _BATCH):
            batch = names[start : start + _BATCH]
            outputs = predictor.read(pool.fitter.frozen.tapped(pool.features(batch)))
            for index, name in enumerate(batch):
                own = {key: outputs[key][index].numpy() for key in ("logits", "probabilities")}
                yield Prediction(str(pool.path(name)), start + index, None, _NO_PIXELS, own)
