"""Segmentation masks, which many datasets keep beside their photographs."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from fsl_wfrm.images.decoding import UnreadableImage, decode
from fsl_wfrm.images.folders import File, Folder

_WORDS = r"(masks?|seg|segmentations?|gt|ground[ _-]?truth)"
_FOLDER = re.compile(rf"(?i)/{_WORDS}/")
_ENDING = re.compile(rf"(?i)[ _.-]{_WORDS}([ _-]?\d+)?$")


def find_masks(folder: Folder) -> Iterator[File]:
    """The images in a class folder that outline another image of the same name."""
    files = {file.name[len(folder.name) :].replace(os.sep, "/"): file for file in folder.images()}
    stems = {path: path.rpartition("/")[2].rsplit(".", 1)[0] for path in files}
    pictured = {stem for path, stem in stems.items() if not _FOLDER.search(path)}
    jpegs = {path.rsplit(".", 1)[0] for path in files if path.lower().endswith((".jpg", ".jpeg"))}
    for path, stem in stems.items():
        is_marked = _FOLDER.search(path) or _ENDING.search(stem)
        is_named = is_marked and _ENDING.sub("", stem) in pictured
        is_twin = path.lower().endswith(".png") and path[:-4] in jpegs
        if is_named or (is_twin and _is_flat(files[path])):
            yield files[path]


def _is_flat(file: File) -> bool:
    """Whether two levels cover nearly all of it, as they do a mask with soft edges."""
    with suppress(UnreadableImage):
        counts = sorted(decode(file.read(), file.name).convert("L").histogram())
        return sum(counts[-2:]) >= 0.9 * sum(counts)
    return False
