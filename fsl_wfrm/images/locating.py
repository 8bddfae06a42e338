"""Finding the file that a cell of a list means."""

import logging
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from unicodedata import normalize
from urllib.parse import unquote

from fsl_wfrm.errors import InputError
from fsl_wfrm.images.folders import File, composed, has_image_suffix, is_junk
from fsl_wfrm.images.tables import Row

logger = logging.getLogger(__name__)

# Label Studio's paths are its server's, and it puts a code before the name of each upload.
_SERVED = re.compile(r"/data/(upload/\d+/((?:[0-9a-f]{8}-)?(.+)))|/data/local-files/\?d=(.+)")


class Locator:
    def __init__(self, folder: Path) -> None:
        self.folder, self.find, self._stems = folder, cache(self._find), cache(_by_stem)

    @classmethod
    def for_list(cls, path: Path, cells: Collection[str]) -> "Locator":
        """The list's own folder, or else one just below it, as Kaggle lays its data out."""
        if any(map(cls(path.parent).find, cells)):
            return cls(path.parent)
        folders = sorted(p for p in path.parent.iterdir() if not is_junk(p.name) and p.is_dir())
        found = [folder for folder in folders if any(map(cls(folder).find, cells))]
        # train.csv goes with train_images, though test_images may have files of the same names.
        named = [f for f in found if re.split(r"[\W_]", f.name.lower())[0] in path.stem.lower()]
        if len(found := named or found) > 1:
            raise InputError(
                f"The images of {path} could be in {found[0]} or in {found[1]}. Put the folder in "
                "each row, or move the list into it."
            )
        if found:
            logger.warning("The images of %s are taken from %s.", path, found[0])
        return cls(found[0] if found else path.parent)

    def names_image(self, cell: str) -> bool:
        return has_image_suffix(cell) or bool(self.find(cell))

    def count(self, cells: Iterable[str]) -> int:
        return sum(map(self.names_image, cells))

    def fullest(self, rows: list[Row], columns: Collection[int]) -> list[int]:
        """The columns that name over half as many different images as any does."""
        counts = {c: self.count({row.cell(c) for row in rows}) for c in columns}
        return [column for column in columns if 2 * counts[column] > max(counts.values())]

    def only(self, row: Row, column: int) -> Path:
        """The image, or where it should have been."""
        file, *rivals = self.find(row.cell(column)) or [self._expected(row.cell(column))]
        if rivals:
            raise row.fault(f"could be {file.name} or {rivals[0].name}. Add the extension")
        return file

    def _expected(self, cell: str) -> Path:
        name = os.fsdecode(cell.replace("\\", "/").encode())
        return Path.home() / name[2:] if name.startswith("~/") else self.folder / name

    def _find(self, cell: str) -> list[Path]:
        """The image of that name, or else those that only add an extension to it."""
        forms = [cell, normalize("NFC", cell), normalize("NFD", cell), cell.removesuffix(".0")]
        if served := _SERVED.fullmatch(unquote(cell)):
            forms += filter(None, served.groups())
        paths = [*map(self._expected, dict.fromkeys(forms)), self.folder / cell] if cell else []
        for path in paths:  # Path.is_file would raise for over-long names.
            if os.path.isfile(path) and File.at(path).is_image():  # noqa: PTH113
                return [path]
        return next(filter(None, (self._stems(p.parent).get(composed(p.name)) for p in paths)), [])


def _by_stem(folder: Path) -> dict[str, list[Path]]:
    stems: dict[str, list[Path]] = {}
    with suppress(OSError, ValueError):
        for file in sorted(folder.iterdir()):
            if has_image_suffix(file.name):
                stems.setdefault(composed(file.stem), []).append(file)
    return stems
