"""What the readers of the benchmarks share."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from fsl_wfrm.episodes.convert.source import Images, Source
from fsl_wfrm.episodes.spec import ClassSpec, DatasetSpec
from fsl_wfrm.errors import InputError
from fsl_wfrm.images.classfolders import SPLITS
from fsl_wfrm.images.folders import File, Folder

IMAGE_FOLDERS = ("images", "data", "train", "val", "test")
"""Where the class folders may be, beside a list of them."""


def split_files(root: Folder, pattern: str) -> dict[str, File]:
    """The files of the splits that are present."""
    return {split: file for split in SPLITS if (file := root.file(pattern.format(split)))}


def peek(file: File, size: int = 2**21) -> str:
    """The start of a file, in lower case. Dropping zeros makes UTF-16's letters look alike."""
    with suppress(Exception), file.open() as stream:
        return stream.read(size).replace(b"\0", b"").lower().decode("latin-1")
    return ""


def synsets(text: str) -> set[str]:
    return set(re.findall(r"\bn\d{8}\b", text))


def class_places(root: Folder, entry: ClassSpec, suggested: Iterable[str] = ()) -> list[Folder]:
    """The folders of a listed class's name, the likeliest first.

    Every split is drawn from ImageNet's `train`, and its own `val` has the same class names.
    """
    usual = (f"{parent}{entry.name}" for parent in ("images/", "data/", "train/", ""))
    places = dict.fromkeys([*suggested, *usual, f"{entry.split}/{entry.name}"])
    return list(filter(None, map(root.folder, places)))


def no_folder(root: Folder, entry: ClassSpec) -> InputError:
    return InputError(
        f'{root.name} has no folder for "{entry.name}", a class of the {entry.split} split. Put or '
        f"link the class folders in {root.name}/images, or choose a whole split with --split."
    )


def source_of(
    root: Folder,
    classes: Mapping[str, Iterable[str]],
    images: Callable[[ClassSpec], Images],
    to_bytes: Callable[[str, Any], bytes] | None = None,
) -> Source:
    """Each split's classes are sorted, so that every form of a dataset gives the same episodes."""
    splits: dict[str, str] = {}
    for split, names in classes.items():
        for name in sorted(names):
            if splits.setdefault(name, split) != split:
                raise InputError(
                    f'In {root.name}, "{name}" is in both the {splits[name]} and the {split} '
                    "split, but few-shot splits cannot share classes. Get the standard split files."
                )
    entries = tuple(ClassSpec(name, 0, split) for name, split in splits.items())
    return Source(DatasetSpec("", entries), images, to_bytes)
