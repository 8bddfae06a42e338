"""Segmentation masks, which many datasets keep beside their photographs."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath

from fsl_wfrm.images.decoding import UnreadableImage, decode
from fsl_wfrm.images.folders import File, Folder

_WORDS = r"(masks?|seg|segmentations?|gt|ground[ _-]?truth)"
_ENDING = re.compile(rf"(?i)[ _.-]{_WORDS}([ _-]?\d+)?$")


def find_masks(folder: Folder) -> Iterator[File]:
    """The images in a class folder that outline another image of the same name."""
    paths = {PurePath(file.name).relative_to(folder.name): file for file in folder.images()}
    apart = {p for p in paths if any(re.fullmatch(_WORDS, part, re.I) for part in p.parts[:-1])}
    stems = {path.stem for path in paths.keys() - apart}
    jpegs = {path.with_suffix("") for path in paths if path.suffix.lower() in (".jpg", ".jpeg")}
    for path, file in paths.items():
        is_marked = path in apart or _ENDING.search(path.stem)
        is_twin = path.suffix.lower() == ".png" and path.with_suffix("") in jpegs
        if (is_marked and _ENDING.sub("", path.stem) in stems) or (is_twin and _is_flat(file)):
            yield file


def _is_flat(file: File) -> bool:
    """Whether two levels cover nearly all of it, as they do a mask with soft edges."""
    with suppress(UnreadableImage):
        counts = sorted(decode(file.read(), file.name).convert("L").histogram())
        return sum(counts[-2:]) >= 0.9 * sum(counts)
    return False
