"""Images in any of the forms that the Python interface accepts, as arrays of one size."""

import io
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fsl_wfrm.errors import InputError, explaining_memory, first_line
from fsl_wfrm.images.decoding import UnreadableImage, decode, squash, to_rgb
from fsl_wfrm.images.folders import File
from fsl_wfrm.images.options import AS_SAVED, Decoding
from fsl_wfrm.images.scientific import TIFF_SIGNATURES, Samples, Tiff
from fsl_wfrm.images.survey import Glance, glance, warn_of_losses
from fsl_wfrm.runtime.parallel import map_ahead

Pixels = NDArray[np.uint8]

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_Bytes = bytes | bytearray | memoryview
_ROUNDING = 1e-3


class Decoded(NamedTuple):
    """What `read_pixels` gives for an image. Given back to it, this passes through unchanged."""

    name: str
    pixels: Pixels | UnreadableImage


def as_images(images: Any) -> Iterable[Any]:
    """A collection of images, which may have been given as one image alone."""
    if hasattr(images, "columns"):  # Iterating over a data frame would give its column names.
        images = np.asarray(images)
    if (
        hasattr(images, "ndim")
        and not _is_tensor(images)
        and np.asarray(images[:0]).dtype.kind in "OU"
    ):
        if images.ndim > 1 and images.shape[1:] != (1,):
            raise InputError(f"Give one column of images, not shape {list(images.shape)}.")
        images = list(np.asarray(images).ravel())
    if getattr(images, "ndim", 0) == 2:
        raise InputError(
            f"An array of shape {list(images.shape)} is not a batch of images. Give "
            "[count, height, width] or [count, height, width, 3], or put one image in a list."
        )
    alone = (
        isinstance(images, str | os.PathLike | Image.Image | File | _Bytes)
        or _is_stream(images)
        or (
            getattr(images, "ndim", 0) == 3
            and (images.shape[2] in _MODES or (_is_tensor(images) and images.shape[0] == 3))
        )
    )
    if not alone and not isinstance(images, Iterable):
        raise InputError(f"Give paths, PIL images or uint8 arrays, not {type(images).__name__}.")
    if not (alone or isinstance(images, Sequence) or hasattr(images, "ndim")):
        return map(snapshot, images)
    if hasattr(images, "ndim") and not alone:
        return (image for image in images)
    listed = [images] if alone else images
    animated = [id(image) for image in listed if getattr(image, "is_animated", False)]
    if len(set(animated)) < len(animated):
        raise InputError(
            "The list holds one image of several frames again and again, so they are all the last. "
            "Give ImageSequence.Iterator itself, or a list of copies."
        )
    return [snapshot(image) if _is_stream(image) else image for image in listed]


def snapshot(image: Any) -> Any:
    """The image as it is now, since an iterator may reuse one frame or buffer for the next."""
    image = _loaded(image)
    if isinstance(image, Image.Image):
        copy: Any = image.copy()
        copy.format = image.format
        if hasattr(image, "tag_v2"):  # A TIFF's depth is among its tags.
            copy.tag_v2 = dict(image.tag_v2)
        return copy
    if _is_tensor(image):
        return image.clone()
    return image.copy() if isinstance(image, np.ndarray) else image


def read_pixels(
    images: Iterable[Any], size: int, decoding: Decoding = AS_SAVED
) -> Iterator[Decoded]:
    """Each image's name and its [size, size, 3] pixels, or why it has none. Reads ahead.

    After the last image it warns, if they use only a sliver of their range.
    """

    def read(numbered: tuple[int, Any]) -> tuple[str, Pixels | UnreadableImage, Glance | None]:
        position, image = numbered
        if isinstance(image, Decoded):
            return *image, None
        name = (isinstance(image, File) and image.name) or f"image {position}"
        try:
            with explaining_memory(f"reading {name}", "Free some, or use fewer or smaller images"):
                picture = _upright(image, name, decoding)
                return name, squash(picture, size), glance(picture)
        except UnreadableImage as error:
            return name, UnreadableImage(name, error.reason), None  # Without the traceback's bytes.

    glances: Counter[Glance] = Counter()
    for name, pixels, seen in map_ahead(read, enumerate(map(_loaded, images))):
        if seen is not None:
            glances[seen] += 1
        yield Decoded(name, pixels)
    warn_of_losses(glances)


def shrunk(images: Iterable[Any], size: int, decoding: Decoding) -> list[Any]:
    """Each image read as it comes, except those that must wait for `with_one_scale`."""
    waiting = {}

    def ready() -> Iterator[Any]:
        for position, image in enumerate(map(_loaded, images)):
            if not decoding.pixel_range and _implies_no_white(image, decoding):
                waiting[position] = image
                yield Decoded("", np.empty(0, np.uint8))
            else:
                yield image

    decoded = list(read_pixels(ready(), size, decoding))
    return [waiting.get(position, image) for position, image in enumerate(decoded)]


def with_one_scale(decoding: Decoding, images: Iterable[Any]) -> Decoding:
    """With the white that suits all those of `images` whose integers imply none."""
    if decoding.pixel_range or decoding.integer_white or decoding.always_on_white:
        return decoding  # The last is an older model's, which goes on as it began.

    def white(image: Any) -> int:
        with suppress(Exception):  # Reading the pixels will report it.
            if _implies_no_white(image, decoding):
                return int(_upright(image, "", decoding).info["scale"][2])
        return 0

    whites = map_ahead(white, map(_loaded, images))
    return replace(decoding, integer_white=max(whites, default=0) or None)


def _implies_no_white(image: Any, decoding: Decoding) -> bool:
    if not isinstance(image, File):
        return isinstance(image, Image.Image) and image.mode == "I" and image.format != "PPM"
    with suppress(Exception):  # Reading the pixels will report it.
        with image.open() as stream:
            is_tiff = stream.read(4) in TIFF_SIGNATURES
        return is_tiff and Tiff(image.read(), decoding).implies_no_white()
    return False


def _loaded(image: Any) -> Any:
    """A File, an array, a PIL image that two threads may read at once, or the error of one."""
    if isinstance(image, Mapping) and image.keys() == {"bytes", "path"}:  # Hugging Face, undecoded.
        image = image["bytes"] or image["path"]
    if isinstance(image, str | os.PathLike):
        return File.at(Path(image))
    if isinstance(image, _Bytes):
        return File.in_memory("", bytes(image))
    if _is_stream(image):
        if isinstance(image, io.TextIOBase) or getattr(image, "closed", False):
            raise InputError('A file object must be open, in the mode "rb".')
        with suppress(AttributeError, OSError):  # A download cannot go back, and need not.
            image.seek(0)
        name = getattr(image, "name", None)
        return File.in_memory(name if isinstance(name, str) else "", image.read())
    if isinstance(image, Image.Image):
        try:
            image.load()
        except Exception as error:
            return error
    return image


def _upright(image: Any, name: str, decoding: Decoding) -> Image.Image:
    if isinstance(image, File):
        return decode(image.read(), name, decoding)
    if isinstance(image, Exception):
        raise UnreadableImage(name, first_line(image))
    if not isinstance(image, Image.Image):
        image = _array(image, name, decoding)
    try:
        if 0 in (image.size if isinstance(image, Image.Image) else image.shape):
            raise ValueError("it has no pixels")
        if isinstance(image, Image.Image):
            return to_rgb(image, decoding)
        ground = Decoding(always_on_white=decoding.always_on_white)
        if decoding.pixel_range or decoding.bands:
            return to_rgb(Samples(image, _MODES.get(image.shape[2])).picture(decoding), ground)
        return to_rgb(Image.fromarray(image[..., 0] if image.shape[2] == 1 else image), ground)
    except ValueError as error:
        raise UnreadableImage(name, first_line(error)) from error


def _array(image: Any, name: str, decoding: Decoding) -> NDArray[Any]:
    """[height, width, bands]. Unusual numbers and bands must be explained by `decoding`."""
    if _is_tensor(image):  # torchvision's order is channels first.
        channels_first = image.ndim == 3 and (image.shape[0] in _MODES or decoding.bands)
        image = image.permute(1, 2, 0) if channels_first else image
        is_short = image.is_floating_point() and image.element_size() < 4  # NumPy has no bfloat16.
        image = (image.float() if is_short else image).numpy(force=True)
    if not isinstance(image, np.ndarray):
        kind = type(image).__name__
        raise InputError(
            f"Images must be paths, bytes, PIL images or arrays, but {name} is {kind}."
        )
    if image.dtype.kind == "f" and not decoding.pixel_range:
        image = _from_unit_range(image, name)
    if image.dtype != np.uint8 and not (decoding.pixel_range and image.dtype.kind in "uif"):
        raise InputError(
            f"Images must be paths, PIL images or arrays of uint8 or floats, but {name} is an "
            f"array of {image.dtype}. For other numbers, state pixel_range."
        )
    if image.ndim != 2 and not (image.ndim == 3 and (image.shape[2] in _MODES or decoding.bands)):
        raise InputError(
            f"An array must be [height, width] or [height, width, 3], but {name} has shape "
            f"{list(image.shape)}. For other bands, state bands."
        )
    return np.atleast_3d(image)


def _from_unit_range(image: NDArray[Any], name: str) -> Pixels:
    if not (np.abs(image - 0.5) <= 0.5 + _ROUNDING).all():
        raise InputError(
            f"Floats must lie from 0 to 1, but those of {name} run from {image.min():.3g} to "
            f"{image.max():.3g}, as if already normalised. Leave out Normalize, which the model "
            "does itself. For another range, state pixel_range."
        )
    pixels: Pixels = np.rint(255 * image.astype(np.float32)).astype(np.uint8)
    return pixels


def _is_stream(image: object) -> bool:
    return hasattr(image, "read") and not isinstance(image, File)


def _is_tensor(image: object) -> bool:
    return hasattr(image, "permute")
