"""Telling class folders from the wrappers, splits and other folders around them."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from fsl_wfrm.errors import InputError, quoted
from fsl_wfrm.images.folders import File, Folder
from fsl_wfrm.images.masks import find_masks
from fsl_wfrm.images.names import (
    class_key,
    is_unlabelled,
    one_spelling,
    tidy,
    warn_of_unlabelled,
)

logger = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")

SPLIT_FOLDERS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_FOLDERS |= dict.fromkeys(("val", "valid", "validation"), "val")

# As in "test1", "seg_train" and "Training Set", but not "train station".
_SPLIT_LIKE = re.compile(
    r"(?i)(\w+[_-])?(train|test|val|valid|validation|unlabell?ed|pred)(ing)?"
    r"[\W_]?(set|data|images|dataset|stg)?[\W_]?\d*"
)


@dataclass(frozen=True)
class ClassFolders:
    """One class's folder, or several whose names are spellings of it."""

    folders: list[Folder]
    masks: set[str]

    def grouped(self) -> Iterator[tuple[File, str | None]]:
        """Each image, and the folder directly inside the class's that holds it, if any."""
        for folder in self.folders:
            inner = [(tidy(name), each.images()) for name, each in folder.folders().items()]
            for group, files in [(None, folder.own_images()), *inner]:
                yield from ((file, group) for file in files if file.name not in self.masks)

    def images(self) -> Iterator[File]:
        return (file for file, _ in self.grouped())


def support_classes(root: Folder, known: list[str], folder_groups: bool) -> dict[str, ClassFolders]:
    root = _unwrap_for_model(root, known, folder_groups) if known else unwrap(root)
    if splits := split_folders(root):
        raise InputError(
            f"{root.name} holds the splits {quoted(splits)}, not classes. Give the folder of the "
            "one to learn from."
        )
    return class_folders(root, known)


def _unwrap_for_model(root: Folder, known: list[str], folder_groups: bool) -> Folder:
    """One class is enough for a model that has others, so a lone folder may be a class."""
    keys = set(map(class_key, known))
    while len(folders := root.folders()) == 1:
        ((name, inner),) = folders.items()
        if not (below := inner.folders()):
            break
        is_deeper = any(folder.folders() for folder in below.values())
        has_known = not keys.isdisjoint(map(class_key, below))
        # A zip usually wraps its classes in a folder of its own name.
        if not has_known and (class_key(name) in keys or name != Path(root.own_name).stem):
            if (
                class_key(name) in keys
                or any(inner.own_images())
                or (folder_groups and not is_deeper)
            ):
                break
            if not is_deeper:
                raise InputError(
                    f'In {root.name}, the new class could be "{name}", or the new classes could be '
                    f'{quoted(below)}. For "{name}", add --groups folders or move its images up '
                    f"into it. For the others, give the folder {inner.name}."
                )
        warn_of_loose_images(root)
        root = inner
    return root


def unwrap(root: Folder) -> Folder:
    """Step inside the folders that only wrap the class folders."""
    while len(folders := root.folders()) == 1:
        (inner,) = folders.values()
        if not inner.folders():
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


def class_folders(root: Folder, known: Collection[str] = ()) -> dict[str, ClassFolders]:
    """Each subfolder is a class, and holds its images at any depth."""
    if broken := root.broken_links():
        raise InputError(
            f"These links in {root.name} lead nowhere, and may be classes: {quoted(broken)}. "
            "Restore or remove them."
        )
    everything = root.folders()
    classes = {name: f for name, f in everything.items() if not is_unlabelled(tidy(name), known)}
    unlabelled = everything.keys() - classes.keys()
    warn_of_unlabelled(root.name, Counter(n for n in unlabelled for _ in everything[n].images()))
    if not classes:
        raise InputError(
            f"{root.name} has no class folders. Put each class's images in a folder, and unpack "
            "any archives."
        )
    if garbled := [name for name in classes if re.search(r"\\x[89a-f][0-9a-f]", name)]:
        raise InputError(
            f"The class names in {root.name}, such as {quoted(garbled[:1])}, are in an unknown "
            "encoding, probably a Windows code page. Unpack the zip where it was made and give the "
            "folder, zip it again with UTF-8 names, or rename the folders."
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
    masks = {file.name for folder in classes.values() for file in find_masks(folder)}
    if masks:
        logger.warning(
            "Leaving out %d mask(s) of other images, such as %s.", len(masks), min(masks)
        )
    labels = one_spelling([_as_known(name, known) for name in classes], known)
    merged = {label: ClassFolders([], masks) for label in sorted(labels)}
    for label, folder in zip(labels, classes.values(), strict=True):
        merged[label].folders.append(folder)
    return merged


def _as_known(name: str, known: Collection[str]) -> str:
    """--sort-into writes _ for what a folder's name cannot hold."""
    pattern = re.escape(name).replace("_", r'(?:[_\x00-\x1f<>:"/\\|?*]|^\.|[. ]$)')
    matches = [label for label in known if re.fullmatch(pattern, label)]
    return matches[0] if len(matches) == 1 else tidy(name)


def warn_of_loose_images(root: Folder) -> None:
    if loose := list(root.own_images()):
        logger.warning(
            "Leaving out %d image(s) that are in no class folder, such as %s.",
            len(loose),
            loose[0].name,
        )


def _check_for_splits(root: Folder, classes: dict[str, Folder]) -> None:
    """Splits under other names than the usual ones, or without labels, would pass for classes."""
    if all(
        re.fullmatch(r"(?i)images[_ -]?\d+", name) and f.folders() for name, f in classes.items()
    ):
        raise InputError(
            f"{root.name} holds the parts of a download, such as {min(classes)}, not classes. Put "
            "the table of labels beside them, or give a list of paths and labels."
        )
    splits = [name for name in classes if _SPLIT_LIKE.fullmatch(name)]
    nested = [name for name in splits if classes[name].folders()]
    if nested and len(splits) == len(classes) and len(root.folders()) > 1:
        raise InputError(
            f"{root.name} holds the splits {quoted(splits)}, not classes. Give the folder of the "
            f"one to learn from, such as {classes[nested[0]].name}."
        )
    if nested or len(splits) > 1:
        logger.warning(
            "In %s, %s count among the classes. If they are splits, give the folder of one.",
            root.name,
            quoted(splits),
        )
