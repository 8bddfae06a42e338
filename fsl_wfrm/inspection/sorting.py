"""Copying images into a folder for each label."""

import re
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path, PurePath

from fsl_wfrm.errors import InputError
from fsl_wfrm.images.folders import File
from fsl_wfrm.images.labelled import Label
from fsl_wfrm.runtime.atomic import require_writable

REJECTED = "none of these"

# What some file system refuses or obeys. A leading dot would also hide the folder from `fit`.
_UNSAFE = re.compile(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$|^(?=(con|prn|aux|nul|(com|lpt)\d)$)', re.I)
_LONGEST_NAME = 200


def require_sortable(root: Path, sources: Iterable[Path]) -> None:
    for source in sources:
        if root.resolve().is_relative_to(source.resolve()):
            raise InputError(
                f"{root} is inside {source}, so its copies would be sorted again. Choose a folder "
                "elsewhere."
            )
    require_writable(root / ".image")  # No label's folder starts with a dot.


def label_folders(root: Path, classes: Sequence[Label]) -> dict[int | None, Path]:
    """A folder directly in `root` for each class's index, and for None. No two are alike."""
    folders: dict[int | None, Path] = {}
    taken: set[str] = set()
    for index, label in [*enumerate(classes), (None, REJECTED)]:
        name = _safe(str(label))
        free = next(n for n in _numbered(name, "") if n.casefold() not in taken)
        taken.add(free.casefold())
        folders[index] = root / free
    return folders


def copy_into(folder: Path, file: File) -> None:
    """Under a numbered name if its own is taken, and not at all if the same file is there."""
    content, own = file.read(), PurePath(file.name)
    folder.mkdir(parents=True, exist_ok=True)
    for name in _numbered(_safe(own.stem), _UNSAFE.sub("_", f"_{own.suffix}")[1:]):
        path = folder / name
        try:
            stream = path.open("xb")
        except FileExistsError:
            if (
                path.is_file()
                and path.stat().st_size == len(content)
                and path.read_bytes() == content
            ):
                return
            continue
        try:
            with stream:
                stream.write(content)
        except BaseException:
            path.unlink()
            raise
        return


def _safe(name: str) -> str:
    short = name.encode(errors="replace")[:_LONGEST_NAME].decode(errors="ignore")
    return _UNSAFE.sub("_", short) or "_"


def _numbered(stem: str, suffix: str) -> Iterable[str]:
    return (f"{stem}{f' ({n})' if n > 1 else ''}{suffix}" for n in count(1))
