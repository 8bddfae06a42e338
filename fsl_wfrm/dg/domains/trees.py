"""Domains as class folders, which may lie inside split folders."""

import logging

from fsl_wfrm.dg.domains.domain import Domain
from fsl_wfrm.dg.domains.splitlists import find_lists, with_lists
from fsl_wfrm.errors import InputError, quoted
from fsl_wfrm.images.folders import Folder
from fsl_wfrm.images.labelled import SPLIT_FOLDERS, class_folders, unwrap, warn_of_loose_images

logger = logging.getLogger(__name__)

# VLCS's `full` repeats its train and crossval folders.
_PARTS: dict[str, str | None] = {**SPLIT_FOLDERS, "crossval": "val", "full": None}
_VLCS_DOMAINS = {"CALTECH", "LABELME", "PASCAL", "SUN"}
_VLCS_CLASSES = {"0": "bird", "1": "car", "2": "chair", "3": "dog", "4": "person"}


def read_tree(root: Folder) -> list[Domain]:
    """The domains in `root`, or in its one folder of images, with any split lists."""
    lists = find_lists([root, *root.folders().values()])
    pictured = [folder for folder in root.folders().values() if any(folder.images())]
    images = pictured[0] if len(pictured) == 1 and lists else root
    folders = {}
    for name, folder in images.folders().items():
        if any(folder.images()):
            folders[name] = folder
        elif not find_lists([folder]):
            logger.warning("Leaving out %s, which has no images.", folder.name)
    if folders and all(name.lower() in _PARTS for name in folders):
        raise _not_a_tree(images, f"it holds the splits {quoted(folders)}")
    if flat := [name for name, folder in folders.items() if not folder.folders()]:
        raise _not_a_tree(images, f'"{flat[0]}" has no class folders')
    if len(folders) < 2:
        raise _not_a_tree(images, f"it has {len(folders)} folder(s) of images")
    warn_of_loose_images(images)
    names = _VLCS_CLASSES if folders.keys() == _VLCS_DOMAINS else {}
    return [with_lists(read_domain(name, _inside(f), names), lists) for name, f in folders.items()]


def read_domain(name: str, root: Folder, renamed: dict[str, str] | None = None) -> Domain:
    return Domain.of(
        name,
        [
            (file, (renamed or {}).get(label, label), part)
            for part, parent in _part_folders(root).items()
            for label, folder in class_folders(parent).items()
            for file in folder.images()
        ],
    )


def _inside(domain: Folder) -> Folder:
    """Office-31 keeps each domain's class folders in one more, called images."""
    return domain if any(name.lower() in _PARTS for name in domain.folders()) else unwrap(domain)


def _part_folders(root: Folder) -> dict[str | None, Folder]:
    folders = root.folders()
    # A class may well be called "train", but then it holds images, not folders.
    named = [name for name in folders if name.lower() in _PARTS and folders[name].folders()]
    if not named:
        return {None: root}
    parts = {_PARTS[name.lower()]: folders[name] for name in named}
    if len(parts) < len(folders):
        raise InputError(
            f"{root.name} must hold either class folders or one folder for each split, but it has "
            f"{quoted(folders)}. Move the others away."
        )
    if "train" in parts:
        parts.pop(None, None)
    elif None in parts:
        parts["train"] = parts.pop(None)
        parts.pop("val", None)
    else:
        raise InputError(f"{root.name} has {quoted(named)} but no train folder. Add it.")
    warn_of_loose_images(root)
    return parts


def _not_a_tree(root: Folder, problem: str) -> InputError:
    return InputError(
        f"{root.name} is not a tree of <domain>/<class>/<image>: {problem}. Give the folder that "
        "holds the domains, or one path for each domain."
    )
