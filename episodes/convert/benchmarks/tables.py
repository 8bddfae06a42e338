"""Images whose labels are in a table."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial

from fsl_wfrm.episodes.convert.benchmarks.common import (
    class_places,
    no_folder,
    peek,
    source_of,
    split_files,
    synsets,
)
from fsl_wfrm.episodes.convert.benchmarks.standards import STANDARDS
from fsl_wfrm.episodes.convert.source import Images, Item, Source, file_item, parsing, png
from fsl_wfrm.episodes.spec import ClassSpec
from fsl_wfrm.errors import InputError
from fsl_wfrm.images.decoding import UnreadableImage, decode, squash
from fsl_wfrm.images.folders import File, Folder, has_image_suffix
from fsl_wfrm.images.names import tidy
from fsl_wfrm.images.tables import plain, read_table, read_text

logger = logging.getLogger(__name__)

_FINDINGS = {
    *("Atelectasis", "Cardiomegaly", "Effusion", "Infiltration", "Mass", "Nodule"),
    "Pneumothorax",
}
_MINI_COLUMNS = (("filename", "label"), ("image_name", "class_name"))
_ISIC = "ISIC2018_Task3_Training"

_Rows = Iterable[tuple[str, str]]
"""An image's file name and its class."""


def mini_imagenet(root: Folder) -> Callable[[], Source] | None:
    """Ravi's tables or EasyFSL's, with the images in one folder or in class folders."""
    tables = split_files(root, "{}.csv")
    head = plain("".join(peek(file, 4096) for file in tables.values()))
    columns = next((c for c in _MINI_COLUMNS if all(plain(name) in head for name in c)), None)
    if columns is None:
        return None
    rows = {split: _pairs(file, *columns) for split, file in tables.items()}
    return partial(_read, root, rows, partial(_mini_places, root))


def lists_mini_imagenet(root: Folder) -> bool:
    """Whether a table has just the classes of a held-out split, and describes these images."""
    for split, names in STANDARDS["mini_imagenet"].held_out.items():
        if (table := root.file(f"{split}.csv")) and synsets(text := peek(table)) == names:
            # Ravi renamed the images, so his tables may lie beside a copy that they do not fit.
            places = _mini_places(root, ClassSpec(min(names), 0, split))
            stems = (name.lower().partition(".")[0] for p in places for name, _ in p.files())
            return not places or not set(re.findall(r"\w+", text)).isdisjoint(stems)
    return False


def _mini_places(root: Folder, entry: ClassSpec) -> list[Folder]:
    return [*class_places(root, entry), *filter(None, [root.folder("images")])]


def isic(root: Folder) -> Callable[[], Source] | None:
    name = f"{_ISIC}_GroundTruth"
    table = root.file(f"{name}/{name}.csv") or root.file(f"{name}.csv")
    if table and (images := _flat(root, f"{_ISIC}_Input")):
        return partial(_read, root, {"test": _one_hot(table)}, lambda entry: [images])
    return None


def chestx(root: Folder) -> Callable[[], Source] | None:
    """The images are in one folder, or in the twelve of the usual download."""
    table = root.file("Data_Entry_2017.csv") or root.file("Data_Entry_2017_v2020.csv")
    if table is None:
        return None
    parts = [name for name in root.folders() if re.fullmatch(r"images_\d+", name)]
    paths = ["images", *parts, *(f"{part}/images" for part in parts)]
    folders = {path: folder for path in paths if (folder := _flat(root, path))}
    rows = {"test": _single_findings(table, folders)}
    return partial(_read, root, rows, lambda entry: [root], _shrunk) if folders else None


def meta_album(root: Folder) -> Callable[[], Source] | None:
    """Its super-categories are left out, since standard episodes ignore them."""
    table, info = root.file("labels.csv"), root.file("info.json")
    if table and info and (images := _flat(root, "images")):
        return partial(_read, root, {"test": _album_rows(table, info)}, lambda entry: [images])
    return None


def has_album_columns(root: Folder) -> bool:
    head = plain("".join(peek(f, 2**14) for f in map(root.file, ("labels.csv", "info.json")) if f))
    return "categorycolumnname" in head or ("filename" in head and "supercategory" in head)


def _flat(root: Folder, name: str) -> Folder | None:
    """With folders in it, it is a user's class folders that happen to lie beside a table."""
    folder = root.folder(name)
    return folder if folder and not folder.folders() else None


# These are generators, so a table is not read until its dataset is.


def _pairs(table: File, image: str, label: str) -> Iterator[tuple[str, str]]:
    for _, cells in read_table(table, image, label):
        yield cells[image], cells[label]


def _one_hot(table: File) -> Iterator[tuple[str, str]]:
    for row, cells in read_table(table, "image"):
        image = cells.pop("image")
        marked = [name.upper() for name, cell in cells.items() if _is_one(cell)]
        if len(marked) != 1:
            raise row.fault(f"has a 1 for {len(marked)} classes. It needs one")
        yield image, marked[0]


def _is_one(cell: str) -> bool:
    with suppress(ValueError):
        return float(cell.replace(",", ".")) == 1
    return False


def _single_findings(table: File, folders: Mapping[str, Folder]) -> Iterator[tuple[str, str]]:
    """Several findings are joined by bars, and so match none of the seven."""
    places = {name: path for path, folder in folders.items() for name, _ in folder.files()}
    for image, findings in _pairs(table, "Image Index", "Finding Labels"):
        if findings.capitalize() in _FINDINGS:
            yield f"{places.get(image, min(folders))}/{image}", findings.capitalize()


def _album_rows(table: File, info: File) -> Iterator[tuple[str, str]]:
    with parsing(info.name):
        names = json.loads(read_text(info))
        image = (names.get("image_column_name") or "FILE_NAME").strip()
        label = (names.get("category_column_name") or "CATEGORY").strip()
    yield from _pairs(table, image, label)


def _shrunk(name: str, data: bytes) -> bytes:
    return png(squash(decode(data, name), 256), level=3)


def _read(
    root: Folder,
    rows: Mapping[str, _Rows],
    locate: Callable[[ClassSpec], list[Folder]],
    to_bytes: Callable[[str, bytes], bytes] | None = None,
) -> Source:
    members: dict[str, dict[str, set[str]]] = {split: {} for split in rows}
    for split, pairs in rows.items():
        labels: dict[str, str] = {}
        for image, label in pairs:
            label = tidy(label)
            members[split].setdefault(label, set()).add(image.replace("\\", "/"))
            if labels.setdefault(image, label) != label:
                logger.warning(
                    '%s has the labels "%s" and "%s". Both are used.', image, labels[image], label
                )
        if not members[split]:
            raise InputError(f"The {split} table of {root.name} has no images. Download it again.")

    def images(entry: ClassSpec) -> Images:
        if not (places := locate(entry)):
            raise no_folder(root, entry)
        names = members[entry.split][entry.name]
        for folder in places:
            files = dict(_located(folder, name) for name in names)
            if any(files.values()):
                return Images(len(files), partial(_items, folder, files))
        raise InputError(
            f'{places[0].name} has no image of the class "{entry.name}", such as {min(names)}. '
            "Download or unpack the rest."
        )

    return source_of(root, members, images, to_bytes)


def _located(folder: Folder, name: str) -> tuple[str, File | None]:
    """Some tables leave out the extension."""
    names = [name] if has_image_suffix(name) else [f"{name}.jpg", f"{name}.JPEG", name]
    found = next(filter(folder.file, names), name)
    return found, folder.file(found)


def _items(folder: Folder, files: Mapping[str, File | None]) -> Iterator[Item]:
    for name in sorted(files):
        path, file = f"{folder.name}/{name}", files[name]
        yield file_item(file) if file else (path, UnreadableImage(path, "it does not exist"))
