"""The files in a folder or a zip archive, without what operating systems leave there."""

import os
import threading
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

from fsl_wfrm.episodes.images import SUFFIXES, UnreadableImage, starts_like_an_image
from fsl_wfrm.errors import InputError, first_line

MAX_FILE_BYTES = 500 * 10**6
# Real archives of images barely compress, but small ones of plain bitmaps can.
MAX_UNPACKED_RATIO = 100
ALWAYS_ALLOWED_UNPACKED_BYTES = 2 * 10**9

_JUNK = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r"}
_UTF8_FLAG = 0x800


@dataclass(frozen=True)
class File:
    name: str
    """How messages and results refer to it."""
    fetch: Callable[[int], bytes]
    """Its first so many bytes."""
    size: int = 0

    @classmethod
    def at(cls, path: Path) -> "File":
        size = 0
        with suppress(OSError, ValueError):  # Reading it will say what is wrong.
            size = path.stat().st_size
        return cls(str(path), partial(_fetch, path), size)

    def read(self) -> bytes:
        if self.size > MAX_FILE_BYTES:
            raise UnreadableImage(self.name, f"it is larger than {MAX_FILE_BYTES // 10**6} MB")
        try:
            return self.fetch(self.size or MAX_FILE_BYTES)
        except Exception as error:  # zipfile passes on the errors of every decompressor.
            reason = getattr(error, "strerror", None) or first_line(error)
            raise UnreadableImage(self.name, reason) from error

    def is_image(self) -> bool:
        """Whether it claims to be an image, by its extension or else by its first bytes."""
        if PurePosixPath(self.name).suffix.lower() in SUFFIXES:
            return True
        with suppress(Exception):
            return starts_like_an_image(self.fetch(16))
        return False


@dataclass
class Folder:
    """Entries are keyed by their names in Unicode's composed form, whichever system wrote them."""

    name: str
    folders: dict[str, "Folder"] = field(default_factory=dict)
    files: dict[str, File] = field(default_factory=dict)

    def subfolders(self) -> list[tuple[str, "Folder"]]:
        return sorted(self.folders.items())

    def own_images(self) -> list[File]:
        return [file for _, file in sorted(self.files.items()) if file.is_image()]

    def images(self) -> list[File]:
        """Every image at any depth, in sorted order."""
        below = [file for _, folder in self.subfolders() for file in folder.images()]
        return self.own_images() + below


@contextmanager
def open_tree(path: Path) -> Iterator[Folder]:
    """List a folder or a zip archive. An archive is read in place, never unpacked."""
    if path.is_dir():
        yield _list_folder(path, ancestors=frozenset())
        return
    with _open_archive(path) as archive:
        yield _list_archive(path, archive)


def find_images(path: Path) -> Iterator[File]:
    """A file itself, or the images below a folder or in a zip. Lists one folder at a time."""
    if path.is_dir():
        yield from _walk(path, ancestors=frozenset())
    elif path.suffix.lower() == ".zip" or not path.exists():
        # The files may be read after this ends, so the archive closes with the last of them.
        yield from _list_archive(path, _open_archive(path)).images()
    else:
        yield File.at(path)


def _walk(path: Path, ancestors: frozenset[Path]) -> Iterator[File]:
    ancestors, folders = ancestors | {path.resolve()}, []
    for child in _children(path, ancestors):
        if child.is_dir():
            folders.append(child)
        elif (file := File.at(child)).is_image():
            yield file
    for folder in folders:
        yield from _walk(folder, ancestors)


def _children(path: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Sorted entries. Broken links count, but not pipes, devices or links that lead back up."""
    with os.scandir(path) as entries:
        names = sorted((entry.name for entry in entries if not is_junk(entry.name)), key=composed)
    for child in map(path.joinpath, names):
        if child.is_dir():
            if child.resolve() not in ancestors:
                yield child
        elif child.is_file() or not child.exists():
            yield child


def is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in _JUNK


def composed(name: str) -> str:
    """macOS stores "é" as two characters, and other systems as one."""
    printable = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", printable)


def _list_folder(path: Path, ancestors: frozenset[Path]) -> Folder:
    folder, ancestors = Folder(str(path)), ancestors | {path.resolve()}
    for child in _children(path, ancestors):
        name = composed(child.name)
        if name in folder.files or name in folder.folders:
            raise _twice(str(path), name)
        if child.is_dir():
            folder.folders[name] = _list_folder(child, ancestors)
        else:
            folder.files[name] = File.at(child)
    return folder


def _fetch(path: Path, count: int) -> bytes:
    with path.open("rb") as stream:
        return stream.read(count)


def _open_archive(path: Path) -> zipfile.ZipFile:
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    try:
        return zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path} is not a folder, a whole zip archive or a .csv or .tsv list. Unpack it, or "
            "download it again."
        ) from error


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

    root, lock = Folder(str(path)), threading.Lock()

    def fetch(member: zipfile.ZipInfo, count: int) -> bytes:
        with lock, archive.open(member) as stream:  # Threads would share one file position.
            return stream.read(count)

    for member in members:
        name = member.filename
        if not member.flag_bits & _UTF8_FLAG:
            with suppress(UnicodeError):  # macOS and Linux write UTF-8 without saying so.
                name = name.encode("cp437").decode()
        *parents, leaf = composed(name).replace("\\", "/").split("/")
        parents = [part for part in parents if part not in ("", ".", "..")]
        if any(map(is_junk, parents)):
            continue
        folder = root
        for part in parents:
            folder = folder.folders.setdefault(part, Folder(f"{folder.name}/{part}"))
        if leaf in folder.files:
            raise _twice(folder.name, leaf)
        if leaf and not is_junk(leaf):
            fetcher = partial(fetch, member)
            folder.files[leaf] = File(f"{folder.name}/{leaf}", fetcher, member.file_size)
    return root


def _twice(folder: str, name: str) -> InputError:
    return InputError(f'{folder} has two entries named "{name}". Rename one.')
