"""An accuracy on images that a model had not seen, with an interval that counts objects."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

_Z = 1.96

WEAK_REJECTION = (
    "The labelled images are too few or too varied to tell images of another kind from their own, "
    "so --reject may let such images through. Add images of more objects."
)


@dataclass(frozen=True)
class Estimate:
    accuracy: float
    """In percent."""
    interval: tuple[float, float]
    """95%, in percent."""
    images: int
    groups: int

    @classmethod
    def of(cls, hits: ArrayLike, groups: ArrayLike, *, held_out: bool = False) -> Self:
        """The share of images that are right, or if `held_out` the mean of the groups' shares.

        The interval is Wilson's, as if all the images of a group stood or fell together. Groups of
        unequal weight count as fewer equal ones, by Kish's effective sample size. Groups that
        were `held_out` in turn count half, since each also taught the models that scored the rest.
        """
        hits = np.asarray(hits, float)
        _, members, sizes = np.unique(np.asarray(groups), return_inverse=True, return_counts=True)
        weights = np.ones(len(sizes)) if held_out else sizes.astype(float)
        share = float(weights @ (np.bincount(members, hits) / sizes) / weights.sum())
        trials = float(weights.sum() ** 2 / (weights @ weights)) / (2 if held_out else 1)
        centre = share * trials + _Z**2 / 2
        spread = _Z * (trials * share * max(0, 1 - share) + _Z**2 / 4) ** 0.5
        low, high = (100 * (centre + sign * spread) / (trials + _Z**2) for sign in (-1, 1))
        return cls(100 * share, (max(0.0, low), min(100.0, high)), len(hits), len(sizes))

    @classmethod
    def stored(cls, training: dict[str, Any]) -> Self | None:
        """A model's own, if it has one."""
        own = training.get("held_out")
        return cls(**own | {"interval": tuple(own["interval"])}) if own else None

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"interval": list(self.interval)}

    def __str__(self) -> str:
        low, high = self.interval
        counted = f"{self.images} images"
        if self.groups < self.images:
            counted += f" in {self.groups} groups"
        return f"{self.accuracy:.1f}% ({counted}; 95% interval {low:.0f}% to {high:.0f}%)"
