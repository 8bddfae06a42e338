"""The TIFFs of instruments, which Pillow refuses or misreads: deep, planar or of many bands."""

import io
import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsl_wfrm.images.options import Decoding
from fsl_wfrm.images.samples import Samples

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_UNPACKED_BYTES = 2 * 10**9

_MODES = {"MINISWHITE": "L", "MINISBLACK": "L", "RGB": "RGB", "SEPARATED": "CMYK"}
_ALPHAS = {1: "a", 2: "A"}  # Premultiplied, or not.


class Tiff:
    """A file's first picture. Building this reads only its tags."""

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
        extra = page.samplesperpixel - colours if _name(page.photometric) in _MODES else 0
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
        if colours not in _MODES or count < len(_MODES[colours]):
            raise ValueError(f"its colours are {colours} in {count} band(s), so save it as RGB")

        mode: str | None = _MODES[colours]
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
