"""Finding a local backbone again from a model file, which must not name its owner's folders.

A route is a path in which each folder is replaced by one byte of its name's hash. That is too
little to recover the name, and enough to pick the folder out from its neighbours. Whatever a route
leads to must still have the backbone's fingerprint.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path, PurePath
from typing import TypedDict

from fsl_wfrm.backbones.loading import split_settings


class Part(TypedDict):
    """A piece of a backbone's source. If it was a path, the text is only its last name."""

    text: str
    routes: list[str]


def hide_paths(source: str, folder: Path) -> list[Part]:
    """A source such as "/runs/last.ckpt@architecture=/nets/small", for a file in `folder`."""
    name, settings = split_settings(source)
    parts = []
    for text in filter(None, [name, *re.split(r"(@\w+=)", settings)]):
        if Path(text).is_absolute():
            path = _normal(Path(text))
            parts.append(Part(text=path.name, routes=_routes(path, _normal(folder))))
        else:
            parts.append(Part(text=text, routes=[]))
    return parts


def find_sources(parts: list[Part], folder: Path) -> Iterator[str]:
    """The sources that these parts may stand for, now that their file is in `folder`."""
    choices = []
    for part in parts:
        found = [str(path) for route in part["routes"] for path in _follow(route, _normal(folder))]
        choices.append(dict.fromkeys(found) if part["routes"] else [part["text"]])
    return map("".join, product(*choices))


def _routes(path: Path, folder: Path) -> list[str]:
    """For a project that moves as a whole, a model that moves alone, and the two side by side."""
    ways = [path.parent.resolve() / path.name, Path(path.name)]
    with suppress(ValueError):  # Windows has no relative path to another drive.
        ways.insert(0, Path(os.path.relpath(path, folder)))
    routes = []
    for way in ways:
        steps = [step if step in ("..", way.anchor) else _hashed(step) for step in way.parent.parts]
        routes.append(PurePath(*steps, way.name).as_posix())
    return routes


def _follow(route: str, folder: Path) -> list[Path]:
    way, places = PurePath(route), [folder]
    for step in way.parent.parts:
        if step in ("..", way.anchor):
            places = [_normal(place / step) for place in places]
        else:
            places = [
                own for place in places for own in _inside(place) if _hashed(own.name) == step
            ]
    ends = [_normal(place / way.name) for place in places]
    return [end for end in ends if os.path.exists(end)]  # noqa: PTH110 (It never raises.)


def _inside(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:  # It is a file, or is not ours to list.
        return []


def _hashed(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:2]


def _normal(path: Path) -> Path:
    """Absolute and without "..", but through the same links, which may lead elsewhere later."""
    return Path(os.path.abspath(path))  # noqa: PTH100
