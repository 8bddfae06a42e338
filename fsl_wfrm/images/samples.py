"""From the numbers in a file, of any depth and in any number of bands, to 8 bits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fsl_wfrm.images.options import Decoding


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
