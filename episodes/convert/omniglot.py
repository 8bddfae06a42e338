"""Omniglot (Lake, Salakhutdinov and Tenenbaum, 2015), split and encoded as Meta-Dataset does."""

import io
from collections.abc import Sequence

from PIL import ImageOps

from fsl_wfrm.episodes.files import File, Folder
from fsl_wfrm.episodes.images import decode
from fsl_wfrm.episodes.spec import SPLITS
from fsl_wfrm.episodes.support import LabelledClass, class_folders
from fsl_wfrm.errors import InputError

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


def classes(root: Folder) -> list[LabelledClass]:
    """Characters in the order of Meta-Dataset's class ids."""
    halves = _find_halves(root)
    if not halves:
        raise InputError(
            f"{root.name} has no {' or '.join(_HALVES)} folder, so it is not Omniglot's raw "
            "layout. Give the folder that holds them."
        )
    background, evaluation = (halves[half].folders if half in halves else {} for half in _HALVES)
    alphabets = [
        *(("train", name, background[name]) for name in sorted(background.keys() - {*_VALIDATION})),
        *(("val", name, background[name]) for name in _VALIDATION if name in background),
        *(("test", name, evaluation[name]) for name in sorted(evaluation)),
    ]
    if not alphabets:
        raise InputError(f"{root.name} has no alphabets. Download Omniglot again.")
    return [
        LabelledClass(f"{alphabet}-{character.name}", character.files, split, alphabet)
        for split, alphabet, folder in alphabets
        for character in class_folders(folder)
    ]


def differences(found: Sequence[LabelledClass], split: str | None) -> list[str]:
    """How a copy differs from the whole dataset, or from the whole of one split."""
    problems = []
    for name in [split] if split else SPLITS:
        count = sum(entry.split == name for entry in found)
        if count != _CHARACTERS[name]:
            problems.append(f"the {name} split has {count} characters, not {_CHARACTERS[name]}")
    if odd := [entry for entry in found if len(entry.files) != _DRAWINGS]:
        problems.append(
            f'{len(odd)} character(s) do not have {_DRAWINGS} images, such as "{odd[0].name}"'
        )
    return problems


def encode(file: File) -> bytes:
    """White strokes on black, as a JPEG of quality 75, like the official records."""
    buffer = io.BytesIO()
    ImageOps.invert(decode(file.read(), file.name)).save(buffer, "JPEG", quality=75)
    return buffer.getvalue()


def _find_halves(root: Folder) -> dict[str, Folder]:
    halves = {name: root.folders[name] for name in _HALVES if name in root.folders}
    if not halves and len(root.folders) == 1:
        return _find_halves(*root.folders.values())
    if not halves and root.name.rstrip("/").endswith(_HALVES):
        return {half: root for half in _HALVES if root.name.endswith(half)}
    # Unpacking images_background.zip into a folder of its own name doubles that name.
    return {name: folder.folders.get(name, folder) for name, folder in halves.items()}
