"""A user's labelled images."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fsl_wfrm.errors import InputError, quoted
from fsl_wfrm.images.decoding import UnreadableImage
from fsl_wfrm.images.folders import File, Folder, open_folder
from fsl_wfrm.images.lists import LIST_SUFFIXES, read_list
from fsl_wfrm.images.names import Label as Label
from fsl_wfrm.images.names import one_spelling

logger = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")

SPLIT_FOLDERS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_FOLDERS |= dict.fromkeys(("val", "valid", "validation"), "val")

# As in "test1", "seg_train" and "Training Set", but not "train station".
_SPLIT_LIKE = re.compile(
    r"(?i)(\w+[_-])?(train|test|val|valid|validation|unlabell?ed|pred)(ing)?"
    r"[\W_]?(set|data|images|dataset|stg)?[\W_]?\d*"
)


class Labelled(NamedTuple):
    """Three lists of one length, sorted by label."""

    files: list[File]
    labels: list[str]
    groups: list[str | None]
    """The group that the user gave each image. One name is one group, whatever the classes."""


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
        listed = sorted(read_list(path), key=lambda entry: entry[0].name)
        entries: list[tuple[File, str, str | None]] = [(*entry, None) for entry in listed]
    elif columns is not None:
        raise InputError(f"--columns is for a list, and {path} is not one. Leave it out.")
    else:
        entries = list(_in_folders(open_folder(path), names, folder_groups))
    labels = one_spelling([label for _, label, _ in entries], names)
    order = sorted(range(len(entries)), key=labels.__getitem__)
    return Labelled([entries[i][0] for i in order], sorted(labels), [entries[i][2] for i in order])


def _in_folders(
    root: Folder, known: Collection[str], folder_groups: bool
) -> Iterator[tuple[File, str, str | None]]:
    root = unwrap(root, known)
    if splits := split_folders(root):
        raise InputError(
            f"{root.name} holds the splits {quoted(splits)}, not classes. Give the folder of the "
            "one to learn from."
        )
    for label, folder in class_folders(root).items():
        yield from ((file, label, None) for file in folder.own_images())
        for name, inner in folder.folders().items():
            yield from ((file, label, name if folder_groups else None) for file in inner.images())


def read_support(
    path: Path, *, one_class: bool = False, known: Collection[str] = ()
) -> dict[str, list[File]]:
    """The files of each class in class folders, a zip of them, or a list of paths and labels."""
    if is_list(path):
        return listed_classes(path, one_class=one_class)
    root = unwrap(open_folder(path), known)
    if splits := split_folders(root):
        raise InputError(
            f"{root.name} holds the splits {quoted(splits)}, not classes. Give the folder of the "
            "one to learn from."
        )
    classes = {name: list(folder.images()) for name, folder in class_folders(root).items()}
    if not one_class:
        require_two_classes(path, list(classes))
    return classes


def is_list(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in LIST_SUFFIXES


def listed_classes(path: Path, *, one_class: bool = False) -> dict[str, list[File]]:
    members: dict[str, list[File]] = {}
    for file, label in read_list(path):
        members.setdefault(label, []).append(file)
    if not (one_class and members):
        require_two_classes(path, list(members))
    return {label: sorted(members[label], key=lambda file: file.name) for label in sorted(members)}


def unwrap(root: Folder, known: Collection[str] = ()) -> Folder:
    """Step inside the folders that only wrap the class folders, but not into a `known` class."""
    while len(folders := root.folders()) == 1:
        ((name, inner),) = folders.items()
        below = inner.folders()
        if not below or (name in known and below.keys().isdisjoint(known)):
            break
        warn_of_loose_images(root)
        root = inner
    return root


def split_folders(root: Folder) -> dict[str, Folder]:
    """The train, val and test folders, if `root` holds those in place of classes."""
    folders = root.folders()
    named = {name: SPLIT_FOLDERS[name.lower()] for name in folders if name.lower() in SPLIT_FOLDERS}
    # A class may well be called "train", but then it holds images, not folders.
    if not any(folders[name].folders() for name in named):
        return {}
    splits = {split: folders[name] for name, split in named.items()}
    if len(splits) < len(folders):
        if len(named) < 2:
            return {}
        raise InputError(
            f"{root.name} has other folders beside its splits, {quoted(named)}. Give the folder "
            "of one split, or move the others away."
        )
    warn_of_loose_images(root)
    return {split: splits[split] for split in SPLITS if split in splits}


def class_folders(root: Folder) -> dict[str, Folder]:
    """Each subfolder is a class, and holds its images at any depth."""
    if broken := root.broken_links():
        raise InputError(
            f"These links in {root.name} lead nowhere, and may be classes: {quoted(broken)}. "
            "Restore or remove them."
        )
    classes = root.folders()
    if not classes:
        raise InputError(
            f"{root.name} has no class folders. Put each class's images in a folder, and unpack "
            "any archives."
        )
    _check_for_splits(root, classes)
    if empty := [name for name, folder in classes.items() if not any(folder.images())]:
        raise InputError(
            f"These class folders in {root.name} have no images: {quoted(empty)}. Add images or "
            "remove the folders."
        )
    inner = [set(folder.folders()) for folder in classes.values()]
    if len(inner) > 1 and len(shared := set.intersection(*inner)) > 1:
        logger.warning(
            "The classes are taken to be %s, though each has the folders %s. If those are the "
            "classes, give the folder just above them.",
            quoted(list(classes)[:5]),
            quoted(sorted(shared)[:5]),
        )
    warn_of_loose_images(root)
    return classes


def warn_of_loose_images(root: Folder) -> None:
    if loose := list(root.own_images()):
        logger.warning(
            "Leaving out %d image(s) that are in no class folder, such as %s.",
            len(loose),
            loose[0].name,
        )


def _check_for_splits(root: Folder, classes: dict[str, Folder]) -> None:
    """Splits under other names than the usual ones, or without labels, would pass for classes."""
    splits = [name for name in classes if _SPLIT_LIKE.fullmatch(name)]
    nested = [name for name in splits if classes[name].folders()]
    if nested and len(splits) == len(classes) > 1:
        raise InputError(
            f"{root.name} holds the splits {quoted(splits)}, not classes. Give the folder of the "
            f"one to learn from, such as {classes[nested[0]].name}."
        )
    if nested or len(splits) > 1:
        logger.warning(
            "In %s, %s count among the classes. If they are splits, give the folder of one.",
            *(root.name, quoted(splits)),
        )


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
