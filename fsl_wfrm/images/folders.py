"""The files in a folder or a zip archive, without what operating systems leave there."""

import io
import logging
import os
import re
import struct
import threading
import unicodedata
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from fsl_wfrm.errors import InputError, first_line
from fsl_wfrm.images.decoding import (
    HEAD_BYTES,
    SUFFIXES,
    UNREAD_FORMATS,
    UnreadableImage,
    starts_like_an_image,
    unread_format,
)

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 500 * 10**6
# Real archives of images barely compress, but small ones of plain bitmaps can.
MAX_UNPACKED_RATIO = 100
ALWAYS_ALLOWED_UNPACKED_BYTES = 2 * 10**9

_JUNK = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r"}
_UTF8_FLAG = 0x800
# Excel, LibreOffice and Numbers save zip archives with these members.
_WORKBOOK_PARTS = {"[Content_Types].xml", "META-INF/manifest.xml", "Index/Document.iwa"}


@dataclass(frozen=True)
class File:
    name: str
    """How messages and results refer to it."""
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    size: Callable[[], int]

    @classmethod
    def at(cls, path: Path) -> "File":
        return cls(str(path), lambda: path.open("rb"), lambda: path.stat().st_size)

    @classmethod
    def in_memory(cls, name: str, content: bytes) -> "File":
        return cls(name, lambda: io.BytesIO(content), lambda: len(content))

    def read(self) -> bytes:
        """An image's bytes."""
        try:
            if self.size() > MAX_FILE_BYTES:
                raise ValueError(f"it is larger than {MAX_FILE_BYTES // 10**6} MB")
            with self.open() as stream:
                return stream.read(self.size() or MAX_FILE_BYTES)
        except MemoryError:  # The file may be sound, so it must not be skipped.
            raise
        except Exception as error:  # zipfile passes on the errors of every decompressor.
            reason = getattr(error, "strerror", None) or first_line(error)
            raise UnreadableImage(self.name, reason) from error

    def is_image(self) -> bool:
        """Whether it claims to be an image, by its extension or else by its first bytes."""
        if has_image_suffix(self.name):
            return True
        with suppress(Exception), self.open() as stream:
            head = stream.read(HEAD_BYTES)
            return starts_like_an_image(head) or bool(unread_format(head, self.name))
        return False


class Folder(ABC):
    """Entries are sorted, and named in Unicode's composed form whichever system wrote them."""

    name: str

    @abstractmethod
    def folders(self) -> dict[str, "Folder"]: ...

    @abstractmethod
    def files(self) -> Iterator[tuple[str, File]]: ...

    @abstractmethod
    def folder(self, path: str) -> "Folder | None":
        """The folder at a relative path, found without listing anything."""

    @abstractmethod
    def file(self, path: str) -> File | None: ...

    def broken_links(self) -> list[str]:
        """Links to nothing, which may have been folders."""
        return []

    @property
    def own_name(self) -> str:
        return Path(self.name).absolute().name

    def own_images(self) -> Iterator[File]:
        """Without those in other formats that have a readable twin, as RAW has beside JPEG."""
        twins: set[str] | None = None
        for name, file in self.files():
            if unread_format(b"", name):
                if twins is None:
                    twins = {other for other, _ in self.files() if _is_readable(other)}
                    twins |= set(map(_stem, twins))
                if _stem(name) in twins:
                    continue
            if file.is_image():
                yield file

    def images(self) -> Iterator[File]:
        """Every image at any depth."""
        yield from self.own_images()
        for folder in self.folders().values():
            yield from folder.images()


def open_folder(path: Path) -> Folder:
    """A folder, or a zip archive, which is read in place and closes with the last of its files."""
    if path.is_dir():
        return _OnDisk(path, ancestors=frozenset(), reported=set())
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path} is not a folder, a whole zip archive or a .csv or .tsv list. Unpack it, "
            "save a spreadsheet as CSV, or download it again."
        ) from error
    if _WORKBOOK_PARTS.intersection(archive.namelist()):
        raise InputError(f'{path} is a spreadsheet or a document. Save it as "CSV UTF-8".')
    return _list_archive(path, archive)


def find_images(path: Path) -> Iterator[File]:
    """A file itself, or the images below a folder or in a zip."""
    if path.is_dir() or path.suffix.lower() == ".zip" or not path.exists():
        return open_folder(path).images()
    return iter([File.at(path)])


def has_image_suffix(name: str) -> bool:
    suffix = name[name.rfind(".") :].lower()
    return suffix in SUFFIXES or suffix in UNREAD_FORMATS


def _is_readable(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in SUFFIXES


def _stem(name: str) -> str:
    return PurePosixPath(name).stem


def is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in _JUNK


def composed(name: str) -> str:
    """macOS stores "é" as two characters, and other systems as one."""
    printable = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", printable)


class _OnDisk(Folder):
    """Listed afresh each time, so that a million files are never all in memory."""

    def __init__(self, path: Path, ancestors: frozenset[Path], reported: set[str]) -> None:
        self.name, self._path, self._ancestors = str(path), path, ancestors | {path.resolve()}
        self._reported = reported

    def folders(self) -> dict[str, Folder]:
        found: dict[str, Folder] = {}
        for name in self._names(lambda entry: entry.is_dir() or _is_broken(entry)):
            if not (self._path / name).exists():
                if (link := str(self._path / name)) not in self._reported:
                    logger.warning("%s is a link to something that does not exist.", link)
                    self._reported.add(link)
                continue
            if composed(name) in found:
                raise _twice(self.name, composed(name))
            if (self._path / name).resolve() not in self._ancestors:  # A link may lead back up.
                found[composed(name)] = self._inner(name)
        return found

    def files(self) -> Iterator[tuple[str, File]]:
        # Broken links count, so that they are reported, but pipes and devices do not.
        names = self._names(lambda entry: entry.is_file() or not Path(entry.path).exists())
        return ((composed(name), File.at(self._path / name)) for name in names)

    def folder(self, path: str) -> Folder | None:
        return self._inner(path) if (self._path / path).is_dir() else None

    def file(self, path: str) -> File | None:
        return File.at(self._path / path) if (self._path / path).is_file() else None

    def broken_links(self) -> list[str]:
        return self._names(_is_broken)

    def _inner(self, path: str) -> Folder:
        return _OnDisk(self._path / path, self._ancestors, self._reported)

    def _names(self, wanted: Callable[[os.DirEntry[str]], bool]) -> list[str]:
        with os.scandir(self._path) as entries:
            return sorted(
                (e.name for e in entries if not is_junk(e.name) and wanted(e)), key=composed
            )


def _is_broken(entry: os.DirEntry[str]) -> bool:
    """A link with an image's name is left to be reported as an unreadable image."""
    if not entry.is_symlink():
        return False
    return not Path(entry).exists() and not has_image_suffix(entry.name)


class _InArchive(Folder):
    def __init__(self, name: str) -> None:
        self.name = name
        self.inner_folders: dict[str, _InArchive] = {}
        self.inner_files: dict[str, File] = {}

    def folders(self) -> dict[str, Folder]:
        return dict(sorted(self.inner_folders.items()))

    def files(self) -> Iterator[tuple[str, File]]:
        return iter(sorted(self.inner_files.items()))

    def folder(self, path: str) -> "_InArchive | None":
        first, _, rest = composed(path).partition("/")
        inner = self.inner_folders.get(first) if first else self
        return inner.folder(rest) if inner and rest else inner

    def file(self, path: str) -> File | None:
        parent, _, leaf = composed(path).rpartition("/")
        folder = self.folder(parent)
        return folder.inner_files.get(leaf) if folder else None


def _list_archive(path: Path, archive: zipfile.ZipFile) -> Folder:
    members = archive.infolist()
    unpacked = sum(member.file_size for member in members)
    if unpacked > max(ALWAYS_ALLOWED_UNPACKED_BYTES, MAX_UNPACKED_RATIO * path.stat().st_size):
        raise InputError(
            f"{path} would unpack to {unpacked / 1e9:.1f} GB, over {MAX_UNPACKED_RATIO} times its "
            "size. If you trust it, unpack it and give the folder."
        )
    if any(member.flag_bits & 1 for member in members):
        raise InputError(f"{path} needs a password. Unpack it and give the folder.")

    root, lock = _InArchive(str(path)), threading.RLock()

    @contextmanager
    def open_member(member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
        with lock, archive.open(member) as stream:  # Threads would share one file position.
            yield stream

    for member, parts in zip(members, _paths_in_zip(members), strict=True):
        *parents, leaf = map(composed, parts)
        parents = [part for part in parents if part not in ("", ".", "..")]
        if any(map(is_junk, parents)):
            continue
        folder = root
        for part in parents:
            folder = folder.inner_folders.setdefault(part, _InArchive(f"{folder.name}/{part}"))
        if leaf in folder.inner_files:
            raise _twice(folder.name, leaf)
        if leaf and not is_junk(leaf):
            folder.inner_files[leaf] = File(
                f"{folder.name}/{leaf}",
                partial(open_member, member),
                partial(int, member.file_size),
            )
    return root


def _paths_in_zip(members: list[zipfile.ZipInfo]) -> Iterator[list[str]]:
    """A name in an unknown code page keeps its bytes, as escapes, so that no two merge."""
    stated = list(map(_stated_name, members))
    unstated = [m.filename for m, name in zip(members, stated, strict=True) if name is None]
    is_utf8 = False
    with suppress(UnicodeError):  # macOS and Linux write UTF-8 without saying so.
        is_utf8 = bool("/".join(unstated).encode("cp437").decode())
    for member, name in zip(members, stated, strict=True):
        if name or is_utf8:
            yield re.split(r"[/\\]", name or member.filename.encode("cp437").decode())
            continue
        # In Japanese and Chinese, a letter's second byte may be a backslash.
        raw = member.filename.encode("cp437")
        parts = raw.split(b"/" if b"/" in raw else b"\\")
        yield [p.decode("cp437" if _is_western(p) else "ascii", "backslashreplace") for p in parts]


def _stated_name(member: zipfile.ZipInfo) -> str | None:
    if member.flag_bits & _UTF8_FLAG or member.filename.isascii():
        return member.filename
    # WinRAR and others add the name in UTF-8, after its length and a checksum of the other one.
    checksum = struct.pack("<I", zlib.crc32(member.orig_filename.encode("cp437")))
    if mark := re.search(rb"(?s)up(..)\x01" + re.escape(checksum), member.extra):
        end = mark.end(1) + int.from_bytes(mark[1], "little")
        return member.extra[mark.end() : end].decode(errors="backslashreplace")
    return None


def _is_western(name: bytes) -> bool:
    """Whether each word is plain letters with a few accented ones, in the zip standard's page."""
    for word in re.findall(rb"[A-Za-z\x80-\xff]+", name):
        unusual = re.sub(rb"[A-Za-z]", b"", word)
        if 2 * len(unusual) >= len(word) or re.search(rb"[^\x80-\x9a\xa0-\xa5\xe1]", unusual):
            return False
    return True


def _twice(folder: str, name: str) -> InputError:
    return InputError(f'{folder} has two entries named "{name}". Rename one.')
