"""Omniglot (Lake, Salakhutdinov and Tenenbaum, 2015). Its split is a rule, so it needs no spec."""

from collections.abc import Sequence
from pathlib import Path

from PIL import ImageOps

from fsl_wfrm.episodes.convert.source import NO_IMAGES, Images, Source, jpeg
from fsl_wfrm.episodes.convert.specs import Specs
from fsl_wfrm.episodes.spec import ClassSpec, DatasetSpec
from fsl_wfrm.errors import InputError
from fsl_wfrm.images.classfolders import SPLITS
from fsl_wfrm.images.decoding import decode
from fsl_wfrm.images.folders import Folder, open_folder

_HALVES = ("images_background", "images_evaluation")
_VALIDATION = (
    "Blackfoot_(Canadian_Aboriginal_Syllabics)",
    "Ojibwe_(Canadian_Aboriginal_Syllabics)",
    "Inuktitut_(Canadian_Aboriginal_Syllabics)",
    "Tagalog",
    "Alphabet_of_the_Magi",
)
_CHARACTERS = {"train": 883, "val": 81, "test": 659}
_DRAWINGS = 20


def recognises(root: Folder) -> bool:
    return bool(_find_halves(root))


def read(root: Folder, specs: Specs) -> Source:
    halves = _find_halves(root)
    if not halves:
        raise InputError(
            f"{root.name} has no {' or '.join(_HALVES)} folder, so it is not Omniglot's raw "
            "layout. Give the folder that holds them."
        )
    background, evaluation = (halves[h].folders() if h in halves else {} for h in _HALVES)
    alphabets = [
        *(("train", name, background[name]) for name in background if name not in _VALIDATION),
        *(("val", name, background[name]) for name in _VALIDATION if name in background),
        *(("test", name, evaluation[name]) for name in evaluation),
    ]
    classes, folders = [], {}
    for split, alphabet, parent in alphabets:
        for character, folder in parent.folders().items():
            classes.append(ClassSpec(f"{alphabet}-{character}", _DRAWINGS, split, alphabet))
            folders[classes[-1].name] = folder

    def images(entry: ClassSpec) -> Images:
        return Images.of_files(folders[entry.name].images) if entry.name in folders else NO_IMAGES

    if specs.folder is not None:
        return Source(specs.dataset("omniglot"), images, _inverted)
    return Source(DatasetSpec("omniglot", tuple(classes), official=True), images, _inverted, _check)


def _check(found: Sequence[ClassSpec], split: str | None) -> list[str]:
    return [
        f"the {name} split has {count} characters, not {_CHARACTERS[name]}"
        for name in ([split] if split else SPLITS)
        if (count := sum(entry.split == name for entry in found)) != _CHARACTERS[name]
    ]


def _inverted(name: str, data: bytes) -> bytes:
    """White strokes on black."""
    return jpeg(ImageOps.invert(decode(data, name)))


def _find_halves(root: Folder) -> dict[str, Folder]:
    halves = {name: folder for name in _HALVES if (folder := root.folder(name))}
    for name in _HALVES:
        archive = root.file(f"{name}.zip")
        if name not in halves and archive and Path(archive.name).is_file():
            halves[name] = open_folder(Path(archive.name))
    if not halves and root.own_name in _HALVES:
        return {root.own_name: root}
    # Unpacking images_background.zip into a folder of its own name doubles that name.
    return {name: folder.folder(name) or folder for name, folder in halves.items()}
