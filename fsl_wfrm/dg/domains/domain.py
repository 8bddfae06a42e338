"""One domain's labelled files, and how they divide into training, validation and test images."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fsl_wfrm.errors import InputError
from fsl_wfrm.images.folders import File

Rows = NDArray[np.int64]
Division = tuple[Rows, Rows, Rows]
"""The rows to train on, to validate on and to test on."""


@dataclass(frozen=True)
class Domain:
    name: str
    classes: tuple[str, ...]
    files: Sequence[File]
    labels: Rows
    official: Mapping[str, Rows] = field(default_factory=dict)
    """Whichever of "train", "val" and "test" the layout itself defines."""

    @classmethod
    def of(cls, name: str, entries: Sequence[tuple[File, str, str | None]]) -> Self:
        """From each image's file, class and official part."""
        classes = sorted({label for _, label, _ in entries})
        numbers = {label: number for number, label in enumerate(classes)}
        parts = np.array([part or "" for _, _, part in entries])
        return cls(
            name,
            tuple(classes),
            [file for file, _, _ in entries],
            np.array([numbers[label] for _, label, _ in entries], np.int64),
            {str(part): np.flatnonzero(parts == part) for part in np.unique(parts) if part},
        )

    def only(self, rows: Rows) -> "Domain":
        """The domain with these images alone. `rows` must be sorted."""
        official = {k: np.flatnonzero(np.isin(rows, part)) for k, part in self.official.items()}
        files = [self.files[row] for row in rows]
        return Domain(self.name, self.classes, files, self.labels[rows], official)

    def untrained_classes(self) -> list[str]:
        """Those that the layout's own training images lack."""
        trained = set(self.labels[self.official.get("train", slice(None))].tolist())
        return [name for label, name in enumerate(self.classes) if label not in trained]

    def official_parts(self, seed: int) -> Division:
        """The layout's own. If it has no validation images, a random tenth is set aside."""
        whole = np.arange(len(self.files))
        test = self.official.get("test", whole)
        train, val = self.official.get("train", whole), self.official.get("val")
        if val is None:
            train, val = self._divide(train, max(1, len(train) // 10), seed)
        return self._checked(train, val, test)

    def domainbed_parts(self, seed: int) -> Division:
        """A random fifth is "out". The rest, "in", is both trained on and reported."""
        inside, outside = self._divide(np.arange(len(self.files)), len(self.files) // 5, seed)
        return self._checked(inside, outside, inside)

    def probe_parts(self, seed: int) -> Division:
        """For a target with its own classes, whose training rows fit a classifier."""
        if (fitted := self.official.get("train")) is not None:
            for part in ("test", "val"):  # PACS's test list, for one, includes its train list.
                scored = np.setdiff1d(self.official.get(part, fitted), fitted)
                if len(scored):
                    return self._checked(fitted, scored, scored)
        order = generator(seed, "split", self.name).permutation(len(self.files))
        by_class = [order[self.labels[order] == label] for label in range(len(self.classes))]
        fitted = np.sort(np.concatenate([rows[::2] for rows in by_class]))
        scored = np.sort(np.concatenate([rows[1::2] for rows in by_class]))
        return self._checked(fitted, scored, scored)

    def _divide(self, rows: Rows, held: int, seed: int) -> tuple[Rows, Rows]:
        shuffled = generator(seed, "split", self.name).permutation(rows)
        return np.sort(shuffled[held:]), np.sort(shuffled[:held])

    def _checked(self, train: Rows, val: Rows, test: Rows) -> Division:
        for what, rows in (("training", train), ("validation", val), ("testing", test)):
            if not len(rows):
                raise InputError(
                    f'The domain "{self.name}" has {len(self.files)} image(s), and none is left '
                    f"for {what}. Add images."
                )
        return train, val, test


def generator(*key: int | str) -> np.random.Generator:
    """A stream that depends on `key` alone, so never on another domain or on what ran before."""
    digest = hashlib.sha256("\0".join(map(str, key)).encode()).digest()
    return np.random.default_rng(int.from_bytes(digest[:16]))
