"""What a user may state about how their files become pictures. It imports no image library."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Self

from fsl_wfrm.errors import InputError


@dataclass(frozen=True)
class Decoding:
    pixel_range: tuple[float, float] | None = None
    """The values that become black and white, in place of those that the file's depth implies."""
    bands: tuple[int, ...] | None = None
    """The bands that become grey, or red, green and blue. The first is 1."""
    truncated: bool = False
    """Whether to read a file that is cut short as far as it goes."""
    first_page: bool = False
    """Whether bands kept on pages of their own may go unchosen, as formats 1 to 4 allow."""
    always_on_white: bool = False
    """Whether whatever is tagged as alpha goes on white, as in formats 1 to 5."""
    integer_white: int | None = None
    """White in signed and 32-bit integers, which imply none. If None, each image has its own."""

    @classmethod
    def of(cls, pixel_range: Any = None, bands: Any = None, **others: Any) -> Self:
        """From flags such as "0,1023" and "4,3,2", or from sequences of numbers."""
        ends = chosen = None
        if pixel_range is not None:
            numbers = _numbers(pixel_range)
            if len(numbers) != 2 or not 0 < numbers[1] - numbers[0] < math.inf:
                raise InputError(
                    "--pixel-range takes the value of black and then a larger one for white, such "
                    f"as 0,1023: not {pixel_range!r}."
                )
            ends = numbers[0], numbers[1]
        if bands is not None:
            numbers = _numbers(bands)
            if not 1 <= len(numbers) <= 3 or not all(n >= 1 and n.is_integer() for n in numbers):
                raise InputError(
                    "--bands takes one, two or three band numbers, counted from 1, such as 4,3,2: "
                    f"not {bands!r}."
                )
            chosen = tuple(map(int, numbers))
        return cls(ends, chosen, **others)

    def stored(self) -> dict[str, Any]:
        """For a stored file's JSON, as the keywords of `of`. Defaults are left out."""
        return {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items() if v}

    def stated(self) -> dict[str, Any]:
        """The part of `stored` that flags set."""
        flags = ("pixel_range", "bands", "truncated")
        return {name: value for name, value in self.stored().items() if name in flags}


AS_SAVED = Decoding()


def _numbers(given: Any) -> list[float]:
    try:
        parts = given if hasattr(given, "__len__") else [given]
        return [float(part) for part in (parts.split(",") if isinstance(parts, str) else parts)]
    except (TypeError, ValueError):
        return []
