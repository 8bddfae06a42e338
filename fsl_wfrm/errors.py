"""The errors that a user can act on."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import TypeVar

T = TypeVar("T")

MAX_COUNT = 10_000_000
"""Beyond it, a slip of the keyboard would hang a run."""
MAX_NUMBER = 1e35
"""Short of float32's largest, 3e38, since an optimiser multiplies its rate before it casts it."""
_NO_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|_STATUS_\w*ALLOC(ATION)?_FAILED"
)


class InputError(ValueError):
    """A setting or a file cannot be used. The message names the cause and the remedy."""


class DivergenceError(ArithmeticError):
    """A loss or a prediction was not finite, so there is no result."""


def require_choice(what: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f'Unknown {what} "{value}". Choose from: {", ".join(choices)}.')


def require_integer(flag: str, value: object, minimum: int, maximum: float = MAX_COUNT) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{flag} must be a whole number of at least {minimum}, not {value!r}.")
    _require_at_most(flag, value, maximum)


def require_positive(flag: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{flag} must be a finite number above 0, not {value!r}.")
    _require_at_most(flag, value, MAX_NUMBER)


def require_between(flag: str, value: object, low: float, high: float = math.inf) -> None:
    if not isinstance(value, Real) or not low <= float(value) <= high or float(value) == math.inf:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{flag} must be a finite number {bounds}, not {value!r}.")
    _require_at_most(flag, value, MAX_NUMBER)


def require_share(share: object) -> None:
    if share is not None and not (isinstance(share, Real) and 0 < float(share) < 1):
        raise InputError(
            f"--reject takes the share of known images to turn away, above 0 and below 1, such as "
            f"0.05: not {share!r}."
        )


def _require_at_most(flag: str, value: Real, maximum: float) -> None:
    if not value <= maximum:
        raise InputError(f"{flag} must be at most {maximum}, not {value}.")


def require_format(path: object, version: object, newest: int) -> None:
    """Refuse a stored file whose format this release does not know."""
    if not isinstance(version, Integral) or int(version) < 1:
        raise InputError(f"{path} is damaged: it has no valid format version.")
    if int(version) > newest:
        raise InputError(
            f"{path} has format version {version}, but this release reads up to version "
            f"{newest}. Upgrade fsl-wfrm."
        )


def quoted(names: Iterable[object]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".:") if lines else type(error).__name__


def require_kind(source: str, value: T, kind: type) -> T:
    """What a user's own code returned, if it is of the right class."""
    if not isinstance(value, kind):
        raise InputError(
            f"{source} must give an instance of {kind.__name__}, not {type(value).__name__}."
        )
    return value


def is_out_of_memory(error: BaseException) -> bool:
    """Python's, a GPU's or a CPU's. The driver and CUDA's libraries say so only in words."""
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError)
        and (type(error).__name__ == "OutOfMemoryError" or bool(_NO_MEMORY.search(str(error))))
    )


@contextmanager
def explaining_memory(task: str, remedy: str) -> Iterator[None]:
    """Turn a failed allocation into an InputError."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"Memory ran out in {task}. {remedy}.") from error
