"""Copying images into a folder for each label.

A hidden record lists the copies that were made, so that a later sort can tell them from what the
user has put there. Only the first kind are ever moved. docs/formats.md describes the record.
"""

import hashlib
import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path, PurePath
from typing import TextIO

from fsl_wfrm.errors import InputError, require_format
from fsl_wfrm.images.folders import File, is_junk
from fsl_wfrm.images.labelled import Label
from fsl_wfrm.images.names import NONE_OF_THESE
from fsl_wfrm.runtime.atomic import require_writable, taking_turns

logger = logging.getLogger(__name__)

RECORD = ".sorted.jsonl"
FORMAT_VERSION = 1

# What some file system refuses or obeys. A leading dot would also hide the folder from `fit`.
_UNSAFE = re.compile(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$|^(?=(con|prn|aux|nul|(com|lpt)\d)$)', re.I)
_NUMBER = re.compile(r" \(\d+\)$")
_LONGEST_NAME = 200
_UNFINISHED = ".copy.partial"

_Home = tuple[Path, set[str]]
"""The folder of all files of one content, and the names that they have there."""


def require_sortable(root: Path, sources: Iterable[Path]) -> None:
    for source in sources:
        if root.resolve().is_relative_to(source.resolve()):
            raise InputError(
                f"{root} is inside {source}, so its copies would be sorted again. Choose a folder "
                "elsewhere."
            )
    require_writable(root / RECORD)


def label_folders(root: Path, classes: Sequence[Label]) -> dict[int | None, Path]:
    """A folder directly in `root` for each class's index, and for None. No two are alike.

    With no classes, the folder of None is `root` itself.
    """
    if not classes:
        return {None: root}
    folders: dict[int | None, Path] = {}
    taken: set[str] = set()
    for index, label in [*enumerate(classes), (None, NONE_OF_THESE)]:
        name = _safe(str(label))
        free = next(n for n in _numbered(name, "") if n.casefold() not in taken)
        taken.add(free.casefold())
        folders[index] = root / free
    return folders


@contextmanager
def sorting(root: Path, classes: Sequence[Label], files: Sequence[File]) -> Iterator["Sorter"]:
    """`files` are all that may be added, listed before the first copy is made."""
    folders, path = label_folders(root, classes), root / RECORD
    _require_outside(root, folders.values(), files)
    root.mkdir(parents=True, exist_ok=True)
    with taking_turns(path), path.open("a+", encoding="ascii", errors="replace") as record:
        sorter = Sorter(root, folders, record, files)
        yield sorter
    if sorter.moved:
        logger.info("Moved %d earlier copies to their new label.", sorter.moved)
    if sorter.left:
        logger.warning(
            "%d image(s) were already filed under another label, and stay there, such as %s. "
            "To sort them afresh, choose an empty folder.",
            len(sorter.left),
            sorter.left[0],
        )


class Sorter:
    """Keeps each image under one label: the one that the user gave it, or else the newest."""

    def __init__(
        self, root: Path, folders: dict[int | None, Path], record: TextIO, inputs: Sequence[File]
    ) -> None:
        self.moved = 0
        self.left: list[Path] = []
        self._root, self._folders, self._record = root, folders, record
        self._ours = self._read_record()
        self._names: dict[Path, Iterator[str]] = {}
        self._homes: dict[str, _Home | None] = {}
        self._by_digest: dict[str, list[Path]] = defaultdict(list)
        self._by_size: dict[int, list[Path]] = defaultdict(list)  # Read once one may be a copy.
        self._labelled = {*folders.values(), *(path.parent for path in self._ours)}
        self._gone = {own for path, own in self._ours.items() if own and not path.exists()}
        sources = {Path(file.name).resolve() for file in inputs}
        inner = [path for path in root.iterdir() if path.is_dir() and not is_junk(path.name)]
        for folder in [root, *inner]:
            if folder in self._labelled:
                (folder / _UNFINISHED).unlink(missing_ok=True)
            elif not self._gone:
                continue
            for path in folder.iterdir():
                if path.is_file() and path.resolve() not in sources:
                    self._by_size[path.stat().st_size].append(path)

    def add(self, file: File, index: int | None) -> None:
        """Copy a file to the folder of a class, unless it is filed already."""
        content, name = file.read(), _own_name(file)
        digest = hashlib.sha256(content).hexdigest()
        if digest not in self._homes:
            self._homes[digest] = self._gather(digest, len(content), self._folders[index])
        if (home := self._homes[digest]) is None:
            return
        folder, names = home
        if _unnumbered(name) not in names:
            folder.mkdir(exist_ok=True)
            unfinished = folder / _UNFINISHED
            try:
                unfinished.write_bytes(content)
                self._rename(unfinished, folder / name, digest)
            finally:
                unfinished.unlink(missing_ok=True)
            names.add(_unnumbered(name))

    def _gather(self, digest: str, size: int, folder: Path) -> _Home | None:
        """Move an earlier model's copies to `folder`. None if the user has filed one elsewhere."""
        copies = self._copies(digest, size)
        elsewhere = [path for path in copies if path.parent != folder]
        if theirs := [path for path in elsewhere if self._ours.get(path) != digest]:
            self.left.append(theirs[0])
            return None
        names = {_unnumbered(path) for path in copies if path.parent == folder}
        for path in elsewhere:
            if _unnumbered(path) not in names:
                self._rename(path, folder / _unnumbered(path), digest)
                names.add(_unnumbered(path))
            self._forget(path)
        return folder, names

    def _copies(self, digest: str, size: int) -> list[Path]:
        for path in self._by_size.pop(size, ()):
            with path.open("rb") as stream:
                found = hashlib.file_digest(stream, "sha256").hexdigest()
            # In a folder that is no label's, only a copy that has left its place was filed there.
            if path.parent in self._labelled or found in self._gone:
                self._by_digest[found].append(path)
        return self._by_digest[digest]

    def _rename(self, path: Path, wanted: Path, digest: str) -> None:
        """To a numbered name if that one is taken. No number is tried twice."""
        names = self._names.setdefault(wanted, _numbered(wanted.stem, wanted.suffix))
        candidates = (wanted.with_name(name) for name in names)
        target = next(free for free in candidates if not (free.exists() or free.is_symlink()))
        self._note(target, digest)  # First, so that no copy is left unrecorded by a kill.
        target.parent.mkdir(exist_ok=True)
        path.rename(target)

    def _forget(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        self._note(path, None)
        self.moved += 1
        with suppress(OSError):  # If it is empty, `fit` would take it for a class with no images.
            path.parent.rmdir()

    def _note(self, path: Path, digest: str | None) -> None:
        name = path.relative_to(self._root).as_posix()
        self._write({"path": name, "sha256": digest})
        self._ours[path] = digest

    def _write(self, entry: dict[str, object]) -> None:
        # A line's start is marked, and not its end, so one that was cut short spoils no other.
        self._record.write("\n" + json.dumps(entry))
        self._record.flush()

    def _read_record(self) -> dict[Path, str | None]:
        """The digest of the copy that was last put at each path, or None if it was moved on."""
        ours: dict[Path, str | None] = {}
        self._record.seek(0)
        lines = self._record.read().splitlines()
        for line in lines:
            with suppress(json.JSONDecodeError, KeyError, TypeError):
                entry = json.loads(line)
                if "format_version" in entry:
                    require_format(self._root / RECORD, entry["format_version"], FORMAT_VERSION)
                ours[self._root / entry["path"]] = entry["sha256"]
        if not lines:
            self._write({"format": "fsl-wfrm-sorted", "format_version": FORMAT_VERSION})
        return ours


def _require_outside(root: Path, folders: Iterable[Path], files: Iterable[File]) -> None:
    targets = {folder.resolve() for folder in folders}
    inner = targets - {root.resolve()}
    for file in files:
        # A link may lie in such a folder, or lead into one.
        for place in (Path(file.name).parent.resolve(), Path(file.name).resolve().parent):
            if place in targets or not inner.isdisjoint(place.parents):
                raise InputError(
                    f"{file.name} is in a folder that images are sorted into, so copies would be "
                    "sorted again. Choose a folder elsewhere."
                )


def _own_name(file: File) -> PurePath:
    own = PurePath(file.name)
    return PurePath(_safe(own.stem) + _UNSAFE.sub("_", f"_{own.suffix}")[1:])


def _unnumbered(path: PurePath) -> str:
    return _NUMBER.sub("", path.stem) + path.suffix


def _safe(name: str) -> str:
    short = name.encode(errors="replace")[:_LONGEST_NAME].decode(errors="ignore")
    return _UNSAFE.sub("_", short) or "_"


def _numbered(stem: str, suffix: str) -> Iterator[str]:
    return (f"{stem}{f' ({n})' if n > 1 else ''}{suffix}" for n in count(1))
