"""Rotated MNIST, in its two forms. Their results are not comparable with each other."""

import io
import logging

import numpy as np
from PIL import Image

from fsl_wfrm.dg.domains.domain import Domain, Rows, generator
from fsl_wfrm.episodes.convert.raw.small import read_idx
from fsl_wfrm.episodes.convert.source import parsing, required
from fsl_wfrm.errors import InputError
from fsl_wfrm.images.folders import File, Folder

logger = logging.getLogger(__name__)

ANGLES = (0, 15, 30, 45, 60, 75)

_TRAINED, _VALIDATED = 100, 20  # Digits of each class.
_CLASSES = tuple("0123456789")


def has_mnist(root: Folder) -> bool:
    return bool(_sets(root))


def shared_digits(root: Folder) -> list[Domain]:
    """Feature-Critic's: the same 1,000 digits at each clockwise angle. Others validate."""
    pixels, labels = _read(root, _sets(root)[:1])
    order = generator("rotated-mnist").permutation(len(labels))
    by_class = [order[labels[order] == digit][: _TRAINED + _VALIDATED] for digit in range(10)]
    if min(map(len, by_class)) < _TRAINED + _VALIDATED:
        raise InputError(f"{root.name} has too few of some digit. Download MNIST again.")
    rows = np.array(by_class).T.flatten()
    trained, validated = np.split(np.arange(len(rows)), [10 * _TRAINED])
    parts = {"train": trained, "val": validated, "test": trained}
    return [
        Domain(f"M{angle}", _CLASSES, _turned(pixels, rows, -angle), labels[rows], parts)
        for angle in ANGLES
    ]


def dealt_digits(root: Folder) -> list[Domain]:
    """DomainBed's: all the digits, dealt into disjoint domains and turned anticlockwise."""
    pixels, labels = _read(root, _sets(root))
    if len(labels) != 70_000:
        logger.warning("DomainBed uses 70,000 digits, but %s has %d.", root.name, len(labels))
    order = generator("rotated-mnist").permutation(len(labels))
    hands = {angle: order[start :: len(ANGLES)] for start, angle in enumerate(ANGLES)}
    return [
        Domain(f"M{angle}", _CLASSES, _turned(pixels, rows, angle), labels[rows])
        for angle, rows in hands.items()
    ]


def _names(stem: str) -> tuple[str, str]:
    return f"{stem}-ubyte.gz", f"{stem}-ubyte"


def _sets(root: Folder) -> list[str]:
    return [s for s in ("t10k", "train") if any(map(root.file, _names(f"{s}-images-idx3")))]


def _read(root: Folder, sets: list[str]) -> tuple[np.ndarray, Rows]:
    pixels, labels = [], []
    for name in sets:
        images = required(root, *_names(f"{name}-images-idx3"))
        labels.append(read_idx(required(root, *_names(f"{name}-labels-idx1")), header=8))
        with parsing(images.name):
            pixels.append(read_idx(images, header=16).reshape(len(labels[-1]), 28, 28))
            if labels[-1].max() > 9:
                raise ValueError("its labels are not digits")
    return np.concatenate(pixels), np.concatenate(labels).astype(np.int64)


def _turned(pixels: np.ndarray, rows: Rows, anticlockwise: int) -> list[File]:
    files = []
    for row in rows:
        buffer = io.BytesIO()
        image = Image.fromarray(pixels[row]).rotate(anticlockwise, Image.Resampling.BILINEAR)
        image.save(buffer, "PPM")
        files.append(File.in_memory(f"digit {row}", buffer.getvalue()))
    return files
