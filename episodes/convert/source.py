"""What every reader hands to the conversion: classes whose images are fetched one by one."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from fsl_wfrm.episodes.spec import ClassSpec, DatasetSpec
from fsl_wfrm.errors import InputError, explaining_memory, first_line
from fsl_wfrm.images.decoding import UnreadableImage, decode
from fsl_wfrm.images.folders import File, Folder

Item = tuple[str, Any]
"""An image's name for messages, and either its raw content or an `UnreadableImage`."""


@dataclass(frozen=True)
class Images:
    """One class's images. `count` is what a quick look suggests; conversion counts for itself."""

    count: int
    items: Callable[[], Iterable[Item]]

    @classmethod
    def of_files(cls, files: Callable[[], Iterable[File]]) -> "Images":
        return cls(sum(1 for _ in files()), lambda: map(file_item, files()))


NO_IMAGES = Images(0, tuple)


@dataclass(frozen=True)
class Source:
    spec: DatasetSpec
    """The classes in order. If it is official, their sizes are those of a whole copy."""
    images: Callable[[ClassSpec], Images]
    to_bytes: Callable[[str, Any], bytes | None] | None = None
    """From an item to the bytes to store, or None to drop it. It may run in another process.

    Without one, items are files, which are stored as they are once they prove to decode.
    """
    check: Callable[[Sequence[ClassSpec], str | None], list[str]] = lambda classes, split: []
    """Further ways in which the classes found, of one split or all, are not the whole dataset.

    Unless the spec is official, it is given the sizes that were counted.
    """


def file_item(file: File) -> Item:
    try:
        return file.name, file.read()
    except UnreadableImage as error:
        return file.name, error


def official_jpeg(name: str, data: bytes) -> bytes:
    """Meta-Dataset copies RGB JPEGs, and encodes everything else afresh."""
    image = decode(data, name, verbatim=True)
    return data if (image.format, image.mode) == ("JPEG", "RGB") else jpeg(image)


def jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.convert("RGB").save(buffer, "JPEG", quality=75)
    return buffer.getvalue()


def png(pixels: np.ndarray, level: int = 6) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=level)
    return buffer.getvalue()


def required(root: Folder, *paths: str) -> File:
    """The first of `paths` that exists."""
    for path in paths:
        if file := root.file(path):
            return file
    raise InputError(f"{root.name} has no {paths[0]}. Download or unpack it again.")


@contextmanager
def parsing(name: object) -> Iterator[None]:
    """Blame the named file for whatever its parser raises."""
    try:
        with explaining_memory(f"reading {name}", "Free some, or convert on a larger machine"):
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{name} is damaged, or is not in the expected format. Download it again. "
            f"({type(error).__name__}: {first_line(error)})"
        ) from error
