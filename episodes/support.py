"""A user's labelled images."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fsl_wfrm.episodes.files import File, Folder, open_tree
from fsl_wfrm.episodes.images import UnreadableImage
from fsl_wfrm.episodes.lists import LIST_SUFFIXES, read_list
from fsl_wfrm.episodes.spec import SPLITS, split_name
from fsl_wfrm.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelledClass:
    name: str
    files: tuple[File, ...]
    split: str = "test"
    group: str | None = None


@contextmanager
def open_support(path: Path) -> Iterator[list[LabelledClass]]:
    """The classes in class folders, a zip of them, or a list of paths and labels."""
    if is_list(path):
        yield listed_classes(path)
        return
    with open_tree(path) as tree:
        root = unwrap(tree)
        if splits := split_folders(root):
            raise InputError(
                f"{root.name} holds the splits {quoted(splits)}, not classes. Give the folder of "
                "the one to learn from."
            )
        classes = class_folders(root)
        require_two_classes(path, [entry.name for entry in classes])
        yield classes


def is_list(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in LIST_SUFFIXES


def listed_classes(path: Path) -> list[LabelledClass]:
    members: dict[str, list[File]] = {}
    for file, label in read_list(path):
        members.setdefault(label, []).append(file)
    require_two_classes(path, list(members))
    return [
        LabelledClass(label, tuple(sorted(files, key=lambda file: file.name)))
        for label, files in sorted(members.items())
    ]


def unwrap(root: Folder) -> Folder:
    """Step inside the folders that only wrap the class folders."""
    while len(root.folders) == 1:
        (inner,) = root.folders.values()
        if not inner.folders:
            break
        root = inner
    return root


def split_folders(root: Folder) -> dict[str, Folder]:
    """The train, val and test folders, if `root` holds those in place of classes."""
    try:
        splits = {split_name(name): folder for name, folder in root.subfolders()}
    except InputError:
        return {}
    # A class may well be called "train", but then it holds images, not folders.
    if len(splits) < len(root.folders) or not any(folder.folders for folder in splits.values()):
        return {}
    return {split: splits[split] for split in SPLITS if split in splits}


def class_folders(root: Folder, split: str = "test") -> list[LabelledClass]:
    """One class for each subfolder, holding the images at any depth below it."""
    classes = [
        LabelledClass(name, tuple(folder.images()), split) for name, folder in root.subfolders()
    ]
    if not classes:
        raise InputError(f"{root.name} has no class folders. Put each class's images in a folder.")
    if empty := [entry.name for entry in classes if not entry.files]:
        raise InputError(
            f"These class folders in {root.name} have no images: {quoted(empty)}. Add images or "
            "remove the folders."
        )
    if loose := root.own_images():
        logger.warning(
            "Leaving out %d image(s) that are in no class folder, such as %s.",
            len(loose),
            loose[0].name,
        )
    return classes


def require_two_classes(source: object, names: Sequence[object]) -> None:
    if len(names) < 2:
        found = f'only one class, "{names[0]}"' if len(names) else "no classes"
        raise InputError(f"{source} has {found}. At least two are needed.")


def report_unreadable(errors: Sequence[UnreadableImage], *, skip: bool) -> None:
    """Name every unreadable image in one message, which is an error unless `skip` is set."""
    if not errors:
        return
    listing = "".join(f"\n  {error.name}: {error.reason}" for error in errors)
    if not skip:
        raise InputError(
            f"{len(errors)} image(s) cannot be read:{listing}\n"
            "Fix or remove them, or go on without them with --skip-unreadable."
        )
    logger.warning("Skipping %d unreadable image(s):%s", len(errors), listing)


def quoted(names: Iterable[object]) -> str:
    return ", ".join(f'"{name}"' for name in names)
