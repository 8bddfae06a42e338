"""Plain values and lists, whatever form a caller gave them in."""

import json
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from fsl_wfrm.errors import InputError, require_between, require_choice

StrPath = str | os.PathLike[str]
Names = str | Iterable[str]
Numbers = float | str | Iterable[float]


def as_json(content: Any) -> Any:
    """`content` as it would be read back from a file, even if it holds NumPy's numbers."""
    return json.loads(json.dumps(content, default=lambda number: number.item()))


def as_list(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    is_many = isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
    return list(value) if is_many else [value]


def names(flag: str, value: Names) -> list[str]:
    if not (found := list(dict.fromkeys(map(str, as_list(value))))):
        raise InputError(f"{flag} is empty. Give at least one name.")
    return found


def choices(what: str, value: Names, known: Collection[str]) -> list[str]:
    chosen = names(f"--{what}", value)
    for name in chosen:
        require_choice(what, name, known)
    return chosen


def existing_paths(value: StrPath | Iterable[StrPath]) -> list[Path]:
    paths = [Path(path) for path in ([value] if isinstance(value, str | os.PathLike) else value)]
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
    return paths


def numbers(flag: str, value: Numbers) -> list[float]:
    """Distinct and in order, so that the order they were given in changes nothing."""
    try:
        found = sorted({float(item) for item in as_list(value)})
    except (TypeError, ValueError):
        found = []
    if not found:
        raise InputError(f'{flag} must be a number, or several with commas, not "{value}".')
    for number in found:
        require_between(flag, number, 0)
    return found
