"""Domains as class folders, with split folders or with split lists such as PACS's."""

import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from fsl_wfrm.dg.domains.domain import Domain, Rows
from fsl_wfrm.errors import InputError, quoted
from fsl_wfrm.images.classfolders import SPLIT_FOLDERS, class_folders, unwrap, warn_of_loose_images
from fsl_wfrm.images.folders import File, Folder, composed
from fsl_wfrm.images.tables import read_text

logger = logging.getLogger(__name__)

# VLCS's `full` repeats its train and crossval folders.
_PARTS: dict[str, str | None] = {**SPLIT_FOLDERS, "crossval": "val", "full": None}
_VLCS_DOMAINS = {"CALTECH", "LABELME", "PASCAL", "SUN"}
_VLCS_CLASSES = {"0": "bird", "1": "car", "2": "chair", "3": "dog", "4": "person"}

Lists = dict[str, dict[str, File]]
"""By domain, and then by part."""

_LIST_NAME = re.compile(r"(.+)_(train|crossval|val|test)(_kfold)?\.txt")
# Copies number the labels from 0 or from 1, so the class comes from the path.
_LABEL = re.compile(r"([\s,;]+\"?\d+(\.0)?\"?)?[\s,;]*$")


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


def find_lists(folders: Iterable[Folder]) -> Lists:
    lists: Lists = {}
    for name, file in (entry for folder in folders for entry in folder.files()):
        if match := _LIST_NAME.fullmatch(name):
            own, part = lists.setdefault(match[1], {}), match[2].replace("crossval", "val")
            if own.setdefault(part, file) is not file:
                raise InputError(f"{own[part].name} and {file.name} list one split. Keep one.")
    return lists


def with_lists(domain: Domain, lists: Lists) -> Domain:
    own = lists.get(domain.name)
    if not own:
        if lists:
            logger.warning('Other domains have split lists, but "%s" has none.', domain.name)
        return domain
    if "train" not in own:
        beside = next(iter(own.values())).name
        raise InputError(f'There is no train list for "{domain.name}" beside {beside}. Add it.')
    rows: dict[str, list[int]] = {}
    for row, file in enumerate(domain.files):
        rows.setdefault(_path(file.name).rpartition("/")[2], []).append(row)
    parts = {part: _rows(file, domain, rows) for part, file in own.items()}
    both = np.intersect1d(parts["train"], parts.get("val", []))
    if len(both):
        raise InputError(
            f"{own['train'].name} and {own['val'].name} share {len(both)} image(s), such as "
            f"{domain.files[both[0]].name}. Validation images must not be trained on."
        )
    return replace(domain, official=parts)


def _rows(file: File, domain: Domain, by_leaf: dict[str, list[int]]) -> Rows:
    found, missing = set(), []
    for number, path in _lines(file):
        # Whatever precedes the domain's name is the folder of whoever made the list.
        _, has_domain, inside = f"/{path}".rpartition(f"/{domain.name}/")
        ending = f"/{domain.name}/{inside}" if has_domain else f"/{domain.name}/{path}"
        candidates = by_leaf.get(path.rpartition("/")[2], [])
        rows = [row for row in candidates if _path(f"/{domain.files[row].name}").endswith(ending)]
        found.update(rows)
        if not rows:
            missing.append(f"\n  line {number}: {path[:200]}")
    if missing:
        raise InputError(
            f'{file.name} names {len(missing)} file(s) that are not in the domain "{domain.name}":'
            f"{''.join(missing[:10])}\nRestore them, or remove those lines."
        )
    if not found:
        raise InputError(f"{file.name} lists no images. Restore it.")
    return np.array(sorted(found))


def _lines(file: File) -> Iterator[tuple[int, str]]:
    text = read_text(file)
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), start=1):
        line = line.strip().strip("\ufeff\u200b\x1a\0")
        if line.startswith("#"):
            logger.warning("Line %d of %s is left out as a comment: %s", number, file.name, line)
        elif path := _LABEL.sub("", line).strip('"'):
            yield number, _path(path)


def _path(text: str) -> str:
    return composed(text).replace("\\", "/")
