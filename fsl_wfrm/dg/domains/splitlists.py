"""PACS's split lists: `<domain>_train_kfold.txt` and its kin, with a path and a label a line."""

import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from fsl_wfrm.dg.domains.domain import Domain, Rows
from fsl_wfrm.errors import InputError
from fsl_wfrm.images.folders import File, Folder, composed
from fsl_wfrm.images.tables import read_text

logger = logging.getLogger(__name__)

Lists = dict[str, dict[str, File]]
"""By domain, and then by part."""

_NAME = re.compile(r"(.+)_(train|crossval|val|test)(_kfold)?\.txt")
# Copies number the labels from 0 or from 1, so the class comes from the path.
_LABEL = re.compile(r"([\s,;]+\"?\d+(\.0)?\"?)?[\s,;]*$")


def find_lists(folders: Iterable[Folder]) -> Lists:
    lists: Lists = {}
    for name, file in (entry for folder in folders for entry in folder.files()):
        if match := _NAME.fullmatch(name):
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
    if len(both := np.intersect1d(parts["train"], parts.get("val", []))):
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
