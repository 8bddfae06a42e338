"""The files of instruments, of any depth and in any number of bands, brought to 8 bits."""

import io
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fsl_wfrm.images.options import Decoding

_MODE_OF_BANDS = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_PNG_DEPTH = 24
_JPEG_2000_START, _JPEG_2000_DEPTH = b"\xff\x4f\xff\x51", 42

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_UNPACKED_BYTES = 2 * 10**9

_MODE_OF_TIFF = {"MINISWHITE": "L", "MINISBLACK": "L", "RGB": "RGB", "SEPARATED": "CMYK"}
_ALPHAS = {1: "a", 2: "A"}  # Premultiplied, or not.


@dataclass(frozen=True)
class Samples:
    values: NDArray[Any]
    """[height, width, bands]"""
    mode: str | None
    """Pillow's name for what the leading bands mean, or None if the file does not say."""
    white: int | None = None
    """The largest value, if the file declares another than its type's."""
    zero_is_white: bool = False

    def picture(self, decoding: Decoding) -> Image.Image:
        """Its `info` has the "scale" that was used, and a "remark" if bands went unused."""
        bands, mode = self._choose(decoding.bands)
        has_alpha = mode[-1] in "Aa"
        colours = [self.values[..., band] for band in bands[: len(bands) - has_alpha]]
        stated = decoding.pixel_range
        if stated and self.values.itemsize == 1 and self.values.dtype.kind == "u":
            # An ordinary photograph among deep files is a finished picture already.
            stated = stated if stated[0] >= 0 and 1 < stated[1] <= 255 else None
        black, white = stated or (0, self._own_white(colours, decoding.integer_white))

        # Pillow keeps the high byte of 16-bit colour, and every layout must agree with it.
        shift = not stated and white == 65535 and len(mode) > 2 and self.values.dtype.kind == "u"
        planes = [_levels(plane, black, white, shift) for plane in colours]
        if self.zero_is_white:
            planes = [255 - plane for plane in planes]
        if has_alpha:
            alpha = self.values[..., bands[-1]]
            planes.append(_levels(alpha, 0, self._own_white([alpha]), shift))
        planes += [np.zeros_like(planes[0])] * (len(mode) - len(planes))
        image = Image.merge(mode, [Image.fromarray(plane) for plane in planes])
        if mode.endswith("a"):
            image = image.convert(mode.upper())
        image.info["scale"] = self.values.dtype.name, black, white
        if not decoding.bands and len(bands) < (count := self.values.shape[2]):
            image.info["remark"] = (
                f"have {count} bands, and only the first {len(bands)} can be used. To choose "
                "others, give --bands"
            )
        return image

    def _choose(self, wanted: tuple[int, ...] | None) -> tuple[list[int], str]:
        count = self.values.shape[2]
        if wanted:
            if max(wanted) > count:
                raise ValueError(f"it has {count} band(s), but --bands asks for band {max(wanted)}")
            return [band - 1 for band in wanted], "L" if len(wanted) == 1 else "RGB"
        if self.mode is None:
            example = "1,2,3" if count > 2 else "1,2"
            raise ValueError(
                f"it has {count} bands, so choose up to three with --bands, such as {example}"
            )
        return list(range(len(self.mode))), self.mode

    def _own_white(self, planes: list[NDArray[Any]], integer_white: int | None = None) -> int:
        kind, bits = self.values.dtype.kind, 8 * self.values.itemsize
        if self.white is not None or (kind == "u" and bits <= 16):
            return self.white or 2**bits - 1
        # These types have no scale of their own. fmin and fmax pass over NaN, which is no data.
        low = min(float(np.fmin.reduce(plane, None, initial=0)) for plane in planes)
        high = max(float(np.fmax.reduce(plane, None, initial=0)) for plane in planes)
        scales = {"f": [1], "i": [255, 65535], "u": [255, 65535, 2**bits - 1]}[kind]
        if integer_white and kind != "f":
            scales = [integer_white]
        slack = 0.5 / 255 if kind == "f" else 0  # Arithmetic overshoots by less than a level.
        for white in scales:
            if low >= -slack and high <= float(white) + slack:
                return int(white)
        raise ValueError(
            f"its values, from {low:g} to {high:g}, lie outside 0 to {scales[-1]}, so state those "
            "of black and white with --pixel-range"
        )


def _levels(plane: NDArray[Any], black: float, white: float, shift: bool) -> NDArray[np.uint8]:
    if shift:
        return np.asarray(plane >> 8, np.uint8)
    # A narrow range far from zero needs more digits than float32 has.
    levels = plane.astype(np.float64 if black else np.result_type(plane, np.float32))
    np.nan_to_num(levels.clip(black, white, out=levels), copy=False, nan=black)
    levels -= black
    levels *= 255 / (white - black)
    rounded: NDArray[np.uint8] = np.rint(levels, out=levels).astype(np.uint8)
    return rounded


def pillow_samples(image: Image.Image) -> Samples:
    if not image.mode.startswith(("F", "I")):
        if image.mode not in _MODE_OF_BANDS.values() or "transparency" in image.info:
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        return Samples(np.atleast_3d(np.asarray(image)), image.mode)
    values, tags = np.atleast_3d(np.asarray(image)), getattr(image, "tag_v2", {})
    white = 65535 if image.format == "PPM" and image.mode == "I" else None
    if "transparency" in image.info:
        alpha = np.where(values == image.info["transparency"], 0, 65535).astype(values.dtype)
        return Samples(np.dstack([values, alpha]), "LA")
    if tags.get(258) == (12,):  # BitsPerSample
        white = 4095
    return Samples(values, "L", white, zero_is_white=tags.get(262) == 0)


def unscaled_samples(image: Image.Image, data: bytes, decoding: Decoding) -> Samples | None:
    """The file's own numbers, if they are needed and Pillow has rescaled them."""
    if image.format == "PNG" and data[_PNG_DEPTH] == 16:
        return _png(data, decoding)
    if decoding.pixel_range and image.format == "PPM":
        return _netpbm(image, data)
    if decoding.pixel_range and image.format == "JPEG2000":
        import imagecodecs

        bits = (data[data.index(_JPEG_2000_START) + _JPEG_2000_DEPTH] & 0x7F) + 1
        if bits > 8:
            values = np.atleast_3d(imagecodecs.jpeg2k_decode(data))
            return Samples(values, _MODE_OF_BANDS.get(values.shape[2]), 2**bits - 1)
    return None


def _png(data: bytes, decoding: Decoding) -> Samples | None:
    declaration = data.find(b"sBIT", 0, data.find(b"IDAT"))
    if declaration < 0 and not decoding.pixel_range:
        return None
    import imagecodecs

    values = np.atleast_3d(imagecodecs.png_decode(data))
    mode, bits = _MODE_OF_BANDS[values.shape[2]], data[declaration + 4] if declaration > 0 else 16
    # The standard stretches the significant bits over all 16, but cameras often leave them low.
    # Stretched values as small as these would have next to nothing in their spare bits.
    left_low = 8 <= bits < 16 and values.max() < 2**bits and (values % 2 ** (16 - bits)).max() > 1
    return Samples(values, mode, 2**bits - 1 if left_low else None)


def _netpbm(image: Image.Image, data: bytes) -> Samples | None:
    ((codec, _, offset, arguments),) = Image.open(io.BytesIO(data), formats=["PPM"]).tile
    if not isinstance(arguments, tuple) or image.mode not in ("I", "RGB") or arguments[1] < 256:
        return None
    shape = image.height, image.width, len(image.getbands())
    if codec == "ppm_plain":
        values = np.array(data[offset:].split()[: math.prod(shape)], np.uint16)
    else:
        values = np.frombuffer(data, ">u2", math.prod(shape), offset)
    return Samples(values.reshape(shape), _MODE_OF_BANDS[shape[2]], arguments[1])


class Tiff:
    """A TIFF's first picture, which Pillow may refuse or misread. Building this reads only tags."""

    def __init__(self, data: bytes, decoding: Decoding) -> None:
        import tifffile

        # An OME-TIFF may name other files, which must not be opened.
        file = tifffile.TiffFile(io.BytesIO(data), _multifile=False)
        self._page: Any = file.pages.first
        self._source: Any = self._page
        self._band_axis = "S"
        may_stack = self._page.samplesperpixel == 1 and (decoding.bands or not decoding.first_page)
        if may_stack and len(file.pages) > 1:
            series = file.series[0]
            # Channels, or tifffile's unnamed axis. Plain pages are frames unless bands are chosen.
            for axis in "CQI" if decoding.bands else "CQ":
                if axis in series.axes and series.shape[series.axes.index(axis)] > 1:
                    self._source, self._band_axis = series, axis
                    break
        self.pixels = int(self._page.imagewidth * self._page.imagelength)
        # As in a camera's RAW file.
        self.is_thumbnail = self._page.is_reduced and (self._page.subifds or len(file.pages) > 1)
        # tifffile calls the last of any four bands alpha, unless it is told otherwise.
        self._doubts_alpha = self._page.software == "tifffile.py" and not decoding.always_on_white
        self.orientation = self._page.tags.valueof("Orientation")

    def is_ordinary(self) -> bool:
        """Whether Pillow can be trusted with it, if it opens it at all."""
        page = self._page
        colours = 3 if _name(page.photometric) == "RGB" else 1
        extra = page.samplesperpixel - colours if _name(page.photometric) in _MODE_OF_TIFF else 0
        plain_alpha = extra == 1 and page.planarconfig == 1 and page.extrasamples != (0,)
        plain_alpha &= not (self._doubts_alpha and colours == 3)
        return bool(
            self._source is page
            and page.bitspersample in (1, 2, 4, 8)
            and page.sampleformat == 1
            and page.imagedepth == 1
            and (not extra or plain_alpha or _name(page.photometric) == "SEPARATED")
        )

    def implies_no_white(self) -> bool:
        dtype = self._page.dtype
        return bool(dtype.kind == "i" or (dtype.kind == "u" and self._page.bitspersample >= 32))

    def samples(self) -> Samples:
        page, values = self._page, self._values()
        colours, count = _name(page.photometric), values.shape[2]
        if colours == "PALETTE":
            palette = page.colormap.T.astype(np.uint16)
            return Samples(palette[values[..., 0]], "RGB", 255 if palette.max() < 256 else None)
        if colours == "YCBCR" and "JPEG" in _name(page.compression) and page.planarconfig == 1:
            colours = "RGB"  # The codec has converted them.
        if colours not in _MODE_OF_TIFF or count < len(_MODE_OF_TIFF[colours]):
            raise ValueError(f"its colours are {colours} in {count} band(s), so save it as RGB")

        mode: str | None = _MODE_OF_TIFF[colours]
        # A fourth band of RGB that the file leaves untagged is alpha by custom.
        extra = page.extrasamples or ((2,) if (mode, count) == ("RGB", 4) else ())
        if self._doubts_alpha and (mode, extra) == ("RGB", (2,)) and not _is_cutout(values[..., 3]):
            extra = ()
        if self._source is not page:
            mode = None
        elif mode != "CMYK" and extra and extra[0] in _ALPHAS and (mode == "RGB" or count == 2):
            mode = f"{mode}{_ALPHAS[extra[0]]}"
        elif mode == "L" and count > 2:
            mode = "RGB" if count == 3 else None
        return Samples(values, mode, self._declared_white(values), colours == "MINISWHITE")

    def _values(self) -> NDArray[Any]:
        """[height, width, bands], of the first time and depth."""
        source, axes = self._source, self._source.axes
        if source.dtype is None or source.dtype.kind not in "buif":
            raise ValueError("its samples are not real numbers, so save their magnitude")
        if math.prod(source.shape) * source.dtype.itemsize > MAX_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to over {MAX_UNPACKED_BYTES // 10**9} GB, so split it")
        values = source.asarray(maxworkers=1).reshape(source.shape)
        if axes == "QYX" and values.shape[2] < min(values.shape[:2]):
            axes = "YXQ"  # tifffile writes [height, width, 5] as a page for each row.
        if self._band_axis not in axes:
            values, axes = values[..., None], axes + self._band_axis
        last = [axes.rindex(axis) for axis in ("Y", "X", self._band_axis)]
        values = np.moveaxis(values, last, (-3, -2, -1))[(0,) * (values.ndim - 3)]
        result: NDArray[Any] = values.astype(np.uint8) if values.dtype == bool else values
        return result

    def _declared_white(self, values: NDArray[Any]) -> int | None:
        page = self._page
        if values.dtype.kind != "u" or isinstance(page.bitspersample, tuple):
            return None  # tifffile has widened bands of unequal depths to the whole type.
        if page.bitspersample < 8 * values.itemsize:
            return int(2**page.bitspersample - 1)
        # Some programs put the picture's own maximum in this tag, so only a depth's counts.
        stated = [int(np.max(page.tags.valueof("MaxSampleValue", 0)))]
        stated += [
            2 ** int(n) - 1 for n in re.findall(r'SignificantBits="(\d\d)"', page.description)
        ]
        depths = [2**bits - 1 for bits in range(9, min(17, page.bitspersample))]
        return next((white for white in stated if white in depths and values.max() <= white), None)


def _is_cutout(band: NDArray[Any]) -> bool:
    """Alpha is mostly clear or opaque, and measurements such as near infrared are not."""
    opaque = np.isin(band, (1,) if band.dtype.kind == "f" else (255, 65535))
    between = ~opaque & (band != 0)
    return bool(opaque.sum() >= between.sum() and opaque.any())


def _name(tag: Any) -> str:
    return str(getattr(tag, "name", tag))
