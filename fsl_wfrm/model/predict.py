"""Classifying any number of images in bounded memory. It needs no torch."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fsl_wfrm.images.decoding import UnreadableImage
from fsl_wfrm.images.folders import File
from fsl_wfrm.images.labelled import Label, report_unreadable
from fsl_wfrm.images.options import Decoding
from fsl_wfrm.images.pixels import Pixels, read_pixels

Floats = NDArray[np.float32]


class Description(Protocol):
    """What a `Model` and an ONNX file both know of themselves."""

    @property
    def classes(self) -> tuple[Label, ...]: ...

    @property
    def is_calibrated(self) -> bool | None:
        """None if the file does not say."""

    def support_digests(self) -> frozenset[str]: ...

    def support_hashes(self) -> list[tuple[str, int]]: ...

    def require_classes(self, reject: float | None = None) -> None: ...

    def require_calibration(self) -> None: ...


class Runner(Protocol):
    """A model's `Predictor`, or an ONNX file."""

    image_size: int
    batch_size: int
    decoding: Decoding

    def run(self, pixels: Pixels) -> dict[str, Floats]:
        """Each output's rows, for uint8 [B, size, size, 3]."""


@dataclass(frozen=True)
class Prediction:
    name: str
    position: int
    """Among the images that were given, unreadable ones included."""
    file: File | None
    pixels: Pixels
    outputs: dict[str, Floats]
    """This image's row of each of the `Runner`'s outputs."""

    @property
    def probabilities(self) -> Floats:
        return self.outputs["probabilities"]

    @property
    def _scores(self) -> Floats:
        """Logits tell apart classes whose probabilities round to 0, but ONNX files lack them."""
        return self.outputs.get("logits", self.probabilities)

    def best(self, count: int) -> list[tuple[int, float]]:
        """Class indices and their probabilities, most likely first."""
        order = np.argsort(-self._scores, kind="stable")[:count]
        return [(int(index), float(self.probabilities[index])) for index in order]

    def choice(self, reject: float | None = None) -> int | None:
        """The class's index, or None if the image is turned away."""
        if reject is not None and self.outputs["familiarity"] < reject:
            return None
        return int(self._scores.argmax())


def predict(
    predictor: Runner,
    images: Iterable[Any],
    on_unreadable: Callable[[UnreadableImage], None],
) -> Iterator[Prediction]:
    """One prediction for each readable image, in order."""
    waiting: deque[tuple[int, File | None]] = deque()

    def remembered() -> Iterator[Any]:
        for position, image in enumerate(images):
            waiting.append((position, image if isinstance(image, File) else None))
            yield image

    def readable() -> Iterator[tuple[str, int, File | None, Pixels]]:
        for name, pixels in read_pixels(remembered(), predictor.image_size, predictor.decoding):
            position, file = waiting.popleft()
            if isinstance(pixels, UnreadableImage):
                on_unreadable(pixels)
            else:
                yield name, position, file, pixels

    stream = readable()
    while batch := list(islice(stream, predictor.batch_size)):
        outputs = predictor.run(np.stack([row[-1] for row in batch]))
        for index, row in enumerate(batch):
            yield Prediction(*row, {key: rows[index].copy() for key, rows in outputs.items()})


def predict_all(predictor: Runner, images: Iterable[Any]) -> Iterator[Prediction]:
    """One for every image, or in the end an error that names all those that are unreadable."""
    errors: list[UnreadableImage] = []
    yield from predict(predictor, images, errors.append)
    report_unreadable(errors, skip=False)
