"""Class folders, with a list of the classes in each split."""

import json
import re
from collections.abc import Callable, Mapping
from functools import partial

from fsl_wfrm.episodes.convert.benchmarks.common import (
    class_places,
    no_folder,
    peek,
    source_of,
    split_files,
    synsets,
)
from fsl_wfrm.episodes.convert.benchmarks.standards import STANDARDS, TIERED_GROUPS
from fsl_wfrm.episodes.convert.source import Images, Source, parsing
from fsl_wfrm.episodes.spec import ClassSpec
from fsl_wfrm.errors import InputError
from fsl_wfrm.images.folders import File, Folder
from fsl_wfrm.images.tables import read_names, read_text

_Classes = dict[str, list[str]]
"""For each class, the paths that its list suggests for its folder."""


def r2d2(author: str) -> Callable[[Folder], Callable[[], Source] | None]:
    """`data/<class>/` and `splits/<author>/<split>.txt` (Bertinetto et al., 2019)."""

    def form(root: Folder) -> Callable[[], Source] | None:
        lists = split_files(root, f"splits/{author}/{{}}.txt")
        return partial(_read, root, lists, _lines) if lists else None

    return form


def tiered(root: Folder) -> Callable[[], Source] | None:
    """Rows of a class's synset and its group's. Standard episodes ignore the groups."""
    lists = split_files(root, "{}.csv")
    if any(map(_groups, lists.values())):
        return partial(_read, root, lists, partial(_lines, pattern=r"n\d{8}"))
    return None


def has_tiered_groups(root: Folder) -> bool:
    lists = split_files(root, "{}.csv")
    return any(_groups(file) == set(TIERED_GROUPS[split]) for split, file in lists.items())


def _groups(file: File) -> set[str]:
    return set(re.findall(r'\bn\d{8}"? *[,;|\t] *"?(n\d{8})(?![^\s",;|])', peek(file)))


def easyfsl(root: Folder) -> Callable[[], Source] | None:
    lists = split_files(root, "{}.json")
    if any('"class_roots"' in peek(file) for file in lists.values()):
        return partial(_read, root, lists, _names_and_roots)
    return None


def has_tiered_roots(root: Folder) -> bool:
    """EasyFSL describes any dataset in this way. Its paths name this one, unless edited."""
    sizes = STANDARDS["tiered_imagenet"].sizes
    texts = {split: peek(file) for split, file in split_files(root, "{}.json").items()}
    return any(
        re.search(r'tiered.?imagenet[^"]*n\d{8}', text) or len(synsets(text)) == sizes[split][0]
        for split, text in texts.items()
    )


def _lines(file: File, pattern: str = ".*") -> _Classes:
    return {name: [] for name in read_names(file, pattern)}


def _names_and_roots(file: File) -> _Classes:
    """A root starts from wherever EasyFSL was run, so any ending of it may be the right path."""
    with parsing(file.name):
        content = json.loads(read_text(file))
        paths = (path.replace("\\", "/").rstrip("/").split("/") for path in content["class_roots"])
        return {
            name.strip(): ["/".join(parts[start:]) for start in range(len(parts))]
            for name, parts in zip(content["class_names"], paths, strict=True)
        }


def _read(root: Folder, lists: Mapping[str, File], parse: Callable[[File], _Classes]) -> Source:
    classes = {split: parse(file) for split, file in lists.items()}
    if empty := [lists[split].name for split, names in classes.items() if not names]:
        raise InputError(f"{empty[0]} lists no classes. Download it again.")

    def images(entry: ClassSpec) -> Images:
        if not (places := class_places(root, entry, classes[entry.split][entry.name])):
            raise no_folder(root, entry)
        return Images.of_files(places[0].images)

    return source_of(root, classes, images)
