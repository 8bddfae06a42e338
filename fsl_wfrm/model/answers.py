"""Predicted labels, among which some may be "none of these"."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fsl_wfrm.images.labelled import Label


class Answers(np.ndarray[Any, Any]):
    """A row of labels in which a rejected image reads as None.

    scikit-learn's metrics cannot sort None among labels. So the array itself, as NumPy's
    functions see it, holds a `stand_in` of the labels' own type that is none of the classes.
    """

    stand_in: Label | None = None

    @classmethod
    def of(cls, choices: Sequence[int | None], classes: Sequence[Label]) -> "Answers":
        stand_in: Any = "(none)" if isinstance(classes[0], str) else -1
        while stand_in in classes:
            stand_in = f"({stand_in})" if isinstance(stand_in, str) else stand_in - 1
        indices = np.array([len(classes) if index is None else index for index in choices], int)
        answers: Answers = np.array([*classes, stand_in])[indices].view(cls)
        answers.stand_in = stand_in
        return answers

    def __array_finalize__(self, source: Any) -> None:
        self.stand_in = getattr(source, "stand_in", None)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        plain = tuple(np.asarray(arg) if isinstance(arg, Answers) else arg for arg in args)
        result = super().__array_function__(function, types, plain, kwargs)
        if function is np.concatenate:  # Batches of answers are still answers.
            result = result.view(Answers)
            result.stand_in = self.stand_in
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return np.array, (self.tolist(), object)

    def __repr__(self) -> str:
        return repr(np.array(self.tolist(), object))

    def __str__(self) -> str:
        return str(np.array(self.tolist(), object))

    def __getitem__(self, key: Any) -> Any:
        item = super().__getitem__(key)
        if isinstance(item, np.ndarray):
            return item
        return None if item == self.stand_in else np.asarray(item).item()

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __contains__(self, label: object) -> bool:
        return bool((self == label).any())

    def __eq__(self, other: object) -> Any:
        theirs = other.tolist() if isinstance(other, Answers) else other
        return np.array(self.tolist(), object) == np.array(theirs, object)

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def tolist(self) -> Any:
        values = np.asarray(self)
        return np.where(values == self.stand_in, np.array(None), values.astype(object)).tolist()
