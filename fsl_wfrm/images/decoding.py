"""From an image file, however it was saved, to the pixels that a person would see."""

import io
import re
import struct
from contextlib import suppress
from functools import cache
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from fsl_wfrm.errors import InputError, explaining_memory, first_line
from fsl_wfrm.images.options import AS_SAVED, Decoding
from fsl_wfrm.images.scientific import TIFF_SIGNATURES, Tiff, pillow_samples, unscaled_samples

MAX_PIXELS = 120_000_000
MAX_METADATA_BYTES = 2**26
SUFFIXES = {".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".pnm", ".ppm"}
SUFFIXES |= {".avif", ".bmp", ".gif", ".heic", ".heif", ".png", ".tif", ".tiff", ".webp"}
SUFFIXES |= {".j2k", ".jpf", ".jpx"}
UNREAD_FORMATS = {".jxl": "JPEG XL", ".dcm": "DICOM", ".dicom": "DICOM", ".exr": "OpenEXR"}
"""Pictures that must not vanish from a folder, though they cannot be decoded."""
UNREAD_FORMATS |= {".hdr": "Radiance", ".psd": "Photoshop", ".tga": "TGA", ".pcx": "PCX"}
UNREAD_FORMATS |= {".svg": "SVG", ".jxr": "JPEG XR", ".qoi": "QOI", ".dds": "DDS"}
UNREAD_FORMATS |= {".fits": "FITS", ".nii": "NIfTI", ".czi": "CZI", ".nd2": "ND2", ".lif": "LIF"}
UNREAD_FORMATS |= dict.fromkeys(
    (".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2", ".srw"), "camera RAW"
)
HEAD_BYTES = 132
"""Enough for any signature. DICOM's comes last."""

# Pillow knows many more, some of which start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM", "GIF", "JPEG2000", "AVIF", "HEIF")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_NEARLY_WHITE = 224
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1")


class UnreadableImage(InputError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"{self.name} cannot be read: {self.reason}."


def decode(
    data: bytes, name: str, decoding: Decoding = AS_SAVED, *, verbatim: bool = False
) -> Image.Image:
    """An upright RGB image, or with `verbatim` the pixels and mode that the file holds.

    The content decides the format, not the name.
    """
    with explaining_memory(f"decoding {name}", "Free some, or shrink the image"):
        try:
            if verbatim:
                return _open(data, decoding)
            return (_from_tiff if data.startswith(TIFF_SIGNATURES) else _from_pillow)(
                data, decoding
            )
        except MemoryError:  # The file may be sound, so it must not be skipped.
            raise
        except Exception as error:  # Decoders raise many types for a damaged file.
            raise UnreadableImage(name, _reason(error, data, name)) from error


def _reason(error: Exception, data: bytes, name: str) -> str:
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return f"it has more than {MAX_PIXELS // 10**6} megapixels, so shrink it"
    if unread := unread_format(data[:HEAD_BYTES], name):
        return f"{unread} files are not read, so save it as PNG, JPEG or TIFF"
    if not isinstance(error, UnidentifiedImageError):
        return first_line(error)
    if data[4:12] in _HEIC_BRANDS and "HEIF" not in _formats():
        return "HEIC needs the pillow-heif package, which the `heic` extra installs"
    if starts_like_an_image(data[:16]):
        return "its header is damaged or cut short"
    return "it is not an image in a known format" if data else "the file is empty"


def _open(data: bytes, decoding: Decoding) -> Image.Image:
    # Pillow's own switch for truncated files is global, and would reach other threads.
    if decoding.truncated and data.startswith(b"\xff\xd8"):
        data += b"\xff\xd9"  # JPEG's end marker.
    image = Image.open(io.BytesIO(data), formats=_formats())
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    try:
        image.load()
    except OSError as error:
        if not (decoding.truncated and "truncated" in str(error).lower()):
            raise
        image.tile = []  # The rows that were decoded stay, and the rest is black.
    return image


def _from_tiff(data: bytes, decoding: Decoding) -> Image.Image:
    try:
        tiff = Tiff(data, decoding)
    except ImportError:
        raise
    except Exception:  # Pillow forgives other damage to the tags than tifffile does.
        return _from_pillow(data, decoding)
    if tiff.pixels > MAX_PIXELS:
        raise Image.DecompressionBombError
    if tiff.is_thumbnail and not decoding.first_page:
        raise ValueError("its first picture is only a thumbnail, so save the full one alone")
    if tiff.is_ordinary():
        with suppress(OSError, ValueError):  # tifffile has more codecs.
            return _from_pillow(data, decoding)
    return _finished(tiff.samples().picture(decoding), tiff.orientation, decoding)


def _from_pillow(data: bytes, decoding: Decoding) -> Image.Image:
    image = _open(data, decoding)
    if samples := unscaled_samples(image, data, decoding):
        return _finished(samples.picture(decoding), _orientation(image), decoding)
    return to_rgb(_cropped(image, data) if image.format == "AVIF" else image, decoding)


def _cropped(image: Image.Image, data: bytes) -> Image.Image:
    """An AVIF's clean aperture, which libavif leaves to its caller and Pillow does not pass on."""
    crops = set(re.findall(rb"(?s)\0\0\0\x28clap(.{32})", data))
    if not crops:
        return image
    if len(crops) > 1 or b"\0\0\0\x0ethmb" in data:
        raise ValueError("it has a crop that may be its thumbnail's, so save it as PNG or JPEG")
    terms = struct.unpack(">IIIIiIiI", crops.pop())
    width, height, right, down = (terms[i] / terms[i + 1] for i in range(0, 8, 2))
    left, top = (image.width - width) / 2 + right, (image.height - height) / 2 + down
    box = int(left), int(top), int(left) + round(width), int(top) + round(height)
    if not (0 <= box[0] < box[2] <= image.width and 0 <= box[1] < box[3] <= image.height):
        raise ValueError("its crop lies outside the picture")
    return image.crop(box)


def starts_like_an_image(head: bytes) -> bool:
    """Whether a file's first bytes are an image's signature, for files with other extensions."""
    return (
        head.startswith((b"\xff\xd8\xff", b"\x89PNG", b"GIF87a", b"GIF89a", *TIFF_SIGNATURES))
        or (head.startswith(b"BM") and head[6:10] == bytes(4))
        or (head[:2] in (b"P4", b"P5", b"P6") and head[2:3] == b"\n")
        or head[8:12] == b"WEBP"
        or head[4:12] in (*_HEIC_BRANDS, b"ftypavif")
    )


def unread_format(head: bytes, name: str) -> str | None:
    """The name of a picture's format, by its signature or extension, if it is one that we lack."""
    if head.startswith((b"\xff\x0a", b"\0\0\0\x0cJXL ")):
        return "JPEG XL"
    if head[128:132] == b"DICM":
        return "DICOM"
    return UNREAD_FORMATS.get(PurePath(name.removesuffix(".gz")).suffix.lower())


def to_rgb(image: Image.Image, decoding: Decoding = AS_SAVED) -> Image.Image:
    """Apply EXIF rotation, scale deep pixels to 8 bits, and put transparency on a plain ground."""
    orientation = _orientation(image)
    if image.mode.startswith(("F", "I")) or decoding.pixel_range or decoding.bands:
        image = pillow_samples(image).picture(decoding)
    return _finished(image, orientation, decoding)


def _orientation(image: Image.Image) -> int | None:
    # ImageOps.exif_transpose also rewrites the tags, and gives up on a picture if one is damaged.
    with suppress(Exception):
        return int(image.getexif()[ExifTags.Base.Orientation])
    return None


def _finished(image: Image.Image, orientation: int | None, decoding: Decoding) -> Image.Image:
    kept = {key: value for key, value in image.info.items() if key in ("scale", "remark")}
    if orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[orientation])
        image.info = {k: v for k, v in image.info.items() if k == "transparency"}  # Turn it once.
    if image.has_transparency_data:
        image = _on_ground(image.convert("RGBA"), decoding)
    image = image if image.mode == "RGB" else image.convert("RGB")
    image.info.update(kept)
    return image


def _on_ground(image: Image.Image, decoding: Decoding) -> Image.Image:
    """On white, or on black if it is white ink, which would vanish."""
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if decoding.always_on_white or np.asarray(on_white).min() < _NEARLY_WHITE:
        return on_white
    on_black = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
    return on_black if np.asarray(on_black)[..., :3].max() > 255 - _NEARLY_WHITE else on_white


def squash(
    image: Image.Image, size: int, interpolation: Image.Resampling = Image.Resampling.BICUBIC
) -> NDArray[np.uint8]:
    """[size, size, 3]: the whole of an RGB image, resized with antialiasing."""
    return np.asarray(image.resize((size, size), interpolation))


def paper_pixels(image: Image.Image, size: int) -> NDArray[np.float32]:
    """[3, size, size], as eTT and WFRM make it: squashed a little larger, then cropped.

    Values run from −1 to 1, and the overshoot of bicubic interpolation is neither clipped nor
    rounded, so each channel is resized in floating point.
    """
    larger = 92 if size == 84 else round(size * 256 / 224)
    bands = [
        b.convert("F").resize((larger, larger), Image.Resampling.BICUBIC) for b in image.split()
    ]
    crop = slice((larger - size) // 2, (larger - size) // 2 + size)
    return np.array(bands, np.float32)[:, crop, crop] / np.float32(127.5) - np.float32(1)


@cache
def _formats() -> tuple[str, ...]:
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    # Pillow's guard against text that unpacks without end stops at 1 MB, which Photoshop exceeds.
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_METADATA_BYTES)
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)
