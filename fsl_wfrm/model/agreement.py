"""How closely an export follows its model on real images."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fsl_wfrm.errors import InputError
from fsl_wfrm.model.predict import Runner, predict_all


@dataclass(frozen=True)
class Agreement:
    images: int
    same: int | None
    """How many got the model's label, or were rejected by both. None for a model of no classes."""
    largest_difference: float
    """In any probability, or with no classes in any feature."""
    mean_difference: float
    """The mean of each image's largest."""
    are_kept: bool

    def __str__(self) -> str:
        images = f"{self.images} {'kept ' if self.are_kept else ''}images"
        gap = f"{self.mean_difference:.2g} on average, and {self.largest_difference:.2g} at most"
        if self.same is None:
            return f"On {images}, the export's features differ from the model's by {gap}."
        text = (
            f"The export agrees with the model on {self.same} of {images} "
            f"({100 * self.same / self.images:.1f}%). Probabilities differ by {gap}."
        )
        if self.are_kept:
            text += " The model learned from these, so expect less on others: use --check."
        return text


def compare(
    model: Runner,
    export: Runner,
    images: Iterable[Any],
    reject: float | None,
    *,
    are_kept: bool = False,
) -> Agreement:
    gaps, same = [], []
    for own in predict_all(model, images):
        outputs = {name: rows[0] for name, rows in export.run(own.pixels[None]).items()}
        name = "probabilities" if "probabilities" in outputs else "features"
        gaps.append(float(np.abs(own.outputs[name] - outputs[name]).max()))
        if name == "probabilities":
            same.append(own.choice(reject) == replace(own, outputs=outputs).choice(reject))
    if not gaps:
        raise InputError("--check needs at least one image.")
    return Agreement(
        len(gaps), sum(same) if same else None, max(gaps), float(np.mean(gaps)), are_kept
    )
