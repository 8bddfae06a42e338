"""A user's labelled images."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from fsl_wfrm.errors import InputError, quoted
from fsl_wfrm.images.classfolders import support_classes
from fsl_wfrm.images.decoding import UnreadableImage
from fsl_wfrm.images.folders import File, open_folder
from fsl_wfrm.images.lists import read_list
from fsl_wfrm.images.names import Label as Label
from fsl_wfrm.images.names import (
    is_unlabelled,
    joined_labels,
    one_spelling,
    warn_of_unlabelled,
)

logger = logging.getLogger(__name__)

LIST_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")


class Labelled(NamedTuple):
    """Three lists of one length, sorted by label."""

    files: list[File]
    labels: list[str]
    groups: list[str | None]
    """The group that the user gave each image. One name is one group, whatever the classes."""

    def by_class(self) -> dict[str, list[File]]:
        classes: dict[str, list[File]] = {}
        for file, label in zip(self.files, self.labels, strict=True):
            classes.setdefault(label, []).append(file)
        return classes


def read_labelled(
    path: Path,
    *,
    columns: str | Sequence[str | int] | None = None,
    known: Iterable[Label] = (),
    folder_groups: bool = False,
) -> Labelled:
    """Class folders, a zip of them, or a list. One class is enough.

    `columns` are a list's paths and labels, by name or by number from 1. Labels that stand for
    `known` classes are spelled as those are. With `folder_groups`, the folders directly inside the
    class folders are groups, and an image outside them has none.
    """
    names = [str(label) for label in known]
    if is_list(path):
        if folder_groups:
            raise InputError(f'{path} is a list, so give its groups in a column called "group".')
        entries = sorted(_listed(path, columns, names), key=lambda entry: (entry[1], entry[0].name))
    elif columns is not None:
        raise InputError(f"--columns is for a list, and {path} is not one. Leave it out.")
    else:
        entries = [
            (file, label, group if folder_groups else None)
            for label, folders in support_classes(open_folder(path), names, folder_groups).items()
            for file, group in folders.grouped()
        ]
    return Labelled(*map(list, zip(*entries, strict=True)))


def is_list(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in LIST_SUFFIXES


def _listed(
    path: Path, columns: str | Sequence[str | int] | None, known: list[str]
) -> list[tuple[File, str, str | None]]:
    chosen = columns.split(",") if isinstance(columns, str) else columns or []
    rows = list(read_list(path, [str(column).strip() for column in chosen]))
    entries = [row for row in rows if not is_unlabelled(row[1], known)]
    if not entries:
        raise InputError(f"{path} lists no labelled images. Fill in the labels.")
    warn_of_unlabelled(path, Counter(row[1] for row in rows if is_unlabelled(row[1], known)))
    labels = one_spelling([label for _, label, _ in entries], known)

    images: dict[str, dict[str, tuple[File, str, str | None]]] = {}
    repeats = []
    for (file, _, group), label in zip(entries, labels, strict=True):
        own = images.setdefault(os.path.normpath(Path(file.name).absolute()), {})
        if label in own:
            repeats.append(file.name)
        own.setdefault(label, (file, label, group))
    if repeats:
        logger.warning("Leaving out %d repeated row(s), such as %s.", len(repeats), repeats[0])
    joined = joined_labels({*labels, *known}) - {*known}
    several = {name: own for name, own in images.items() if len(own) > 1 or joined & own.keys()}
    listing = [f"\n  {name}: {quoted(own)}" for name, own in several.items()]
    if len(several) > max(1, len(images) / 10):
        raise InputError(
            f"{path} gives several labels to {len(several)} of its {len(images)} images, but an "
            f"image has one class:{''.join(listing[:5])}\nKeep one label for each, or name each "
            'mixture as a class of its own, such as "cat+dog".'
        )
    if several:
        logger.warning("These images have several labels, used as given:%s", "".join(listing))
    return [entry for own in images.values() for entry in own.values()]


def require_two_classes(source: object, names: Sequence[object]) -> None:
    if len(names) < 2:
        found = f'only one class, "{names[0]}"' if len(names) else "no classes"
        raise InputError(f"{source} has {found}. At least two are needed.")


def refuse_empty_classes(names: Sequence[object]) -> None:
    if names:
        raise InputError(f"These classes have no readable image: {quoted(names)}. Remove them.")


def report_unreadable(errors: Sequence[UnreadableImage], *, skip: bool) -> None:
    """Name every unreadable image in one message, which is an error unless `skip` is set."""
    if not errors:
        return
    listing = "".join(f"\n  {error.name}: {error.reason}" for error in errors)
    if not skip:
        raise InputError(
            f"{len(errors)} image(s) cannot be read:{listing}\n"
            "Fix or remove them, or on the command line go on with --skip-unreadable."
        )
    logger.warning("Skipping %d unreadable image(s):%s", len(errors), listing)
