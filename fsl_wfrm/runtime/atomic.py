"""Writing a file so that it is either complete or untouched, and never over a user's own."""

import glob
import logging
import os
import re
import secrets
import shutil
import socket
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fsl_wfrm.errors import InputError

logger = logging.getLogger(__name__)

_ABANDONED_SECONDS = 600
_END_BYTES = 2**24
# What tells each kind of file that we write from any other, in its first and last bytes.
_MARKS = {
    "a model": rb'.{8}\{.*"format":"fsl-wfrm-model"',
    "a backbone": rb'.{8}\{.*"format":"fsl-wfrm-backbone"',
    "an ONNX model": rb"\x08.\x12.*\x06format\x12\rfsl-wfrm-onnx",
    "a store": rb"\x89HDF\r\n\x1a\n\x03.{,200}\x07offsets.{,40}\x04spec",
    "a checkpoint": rb"PK\x03\x04.{,200}\x00format_version",
    # Uncompressed, with text in `paths`, then `features`, and no third array.
    "a NumPy archive": rb"PK\x03\x04.{4}\0\0.{20}paths\.npy.{,60}'<U.*features\.npy.{,120}"
    rb"PK\x05\x06\0{4}\x02\0",
    # Pages from before 0.2 name no generator, and are known by their title or their style.
    "an HTML page": rb'<!doctype html>.{,400}(name="generator" content="fsl-wfrm"'
    rb"|<title>(Few-shot results|Domain generalisation results|Worst-case features)</title>\s+<sty"
    rb"|'unsafe-inline'\">\s+<style>\s+:root \{ color-scheme: light dark; font: 14px/1\.4 )",
}


@contextmanager
def replacing(path: Path, kind: str | None = None, *, alone: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` if the block succeeds.

    Given a `kind`, one of `_MARKS`, no other file is replaced. Writers of one path wait for each
    other. With `alone`, it is an error for another to be at work, or to finish first.
    """
    with _locked(path, "writing", wait=not alone) as is_locked:
        before, temporary = _version(path), _create_beside(path)
        try:
            _remove_leftovers(path, temporary, is_locked)
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            if alone and _version(path) != before:
                raise InputError(f"Another process wrote {path} meanwhile. Choose another name.")
            _require_kind(path, kind)
            if path.exists():
                shutil.copymode(path, temporary)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """For a block that reads `path` and then rewrites it, so that no other's change is lost."""
    if not path.parent.is_dir():  # A lock would leave the folder behind if the work failed.
        yield
        return
    with _locked(path, "updating", wait=True) as is_locked:
        if not is_locked:
            logger.warning("%s cannot be locked. Start no other update of it meanwhile.", path)
        yield


def require_writable(
    path: Path, inputs: Iterable[str | os.PathLike[str] | None] = (), kind: str | None = None
) -> None:
    """Fail before long work whose result `replacing` would refuse, or would put over an input."""
    for source in map(Path, filter(None, inputs)):
        if path.is_file() and source.exists() and path.samefile(source):
            raise InputError(f"{path} is also an input, and would be lost. Choose another name.")
    _require_kind(path, kind)
    # The folder may not exist yet, and should not be left behind if the work fails.
    nearest = next(p for p in (path, *path.absolute().parents) if p.absolute().parent.exists())
    _create_beside(nearest).unlink(missing_ok=True)


def is_of_kind(path: Path, kind: str) -> bool:
    """Whether fsl-wfrm wrote this file, as that kind. It may have been damaged since."""
    with path.open("rb") as file:
        start = file.read(_END_BYTES)
        file.seek(max(len(start), path.stat().st_size - _END_BYTES))
        return bool(re.match(_MARKS[kind], start + file.read(), re.DOTALL))


def _require_kind(path: Path, kind: str | None) -> None:
    if kind and path.is_file() and path.stat().st_size and not is_of_kind(path, kind):
        raise InputError(
            f"{path} exists and is not {kind} that fsl-wfrm wrote. Choose another name, or delete "
            "it yourself."
        )


@contextmanager
def _locked(path: Path, doing: str, *, wait: bool) -> Iterator[bool]:
    """Yield whether the lock is held, since some file systems have none."""
    lock = FileLock(path.parent / f"{_prefix(path)}.{doing}.lock", mode=0o666)
    try:
        lock.acquire(timeout=2 if wait else 0)
    except Timeout:
        busy = f"Another process is {doing} {path}."
        if not wait:
            raise InputError(f"{busy} Wait for it, or choose another name.") from None
        logger.warning("%s Waiting for it.", busy)
        lock.acquire()
    except OSError:
        pass
    try:
        yield lock.is_locked
    finally:
        # Before the release, since filelock starts again if the file that it locks has gone.
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def _create_beside(path: Path) -> Path:
    if path.exists() and not path.is_file():
        kind = "a folder" if path.is_dir() else "a device or a pipe"
        raise InputError(f"{path} is {kind}. Give the name of a file to write.")
    temporary = path.with_name(f"{_prefix(path)}-{_machine()}-{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch()
    except OSError as error:
        raise InputError(
            f"Cannot write in {path.parent}: {error.strerror}. Choose another folder."
        ) from error
    return temporary


def _prefix(path: Path) -> str:
    return f".{path.name[:40]}.{zlib.crc32(os.fsencode(path.name)):08x}"


def _machine() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"


def _version(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None


def _remove_leftovers(path: Path, own: Path, is_locked: bool) -> None:
    """What a killed attempt at the same file left, which can be a hundred gigabytes."""
    for other in set(path.parent.glob(f"{glob.escape(_prefix(path))}*.partial")) - {own}:
        with suppress(OSError):
            # On some clusters a lock holds only among the processes of one machine.
            has_ended = is_locked and f"-{_machine()}-" in other.name
            if has_ended or own.stat().st_mtime - other.stat().st_mtime > _ABANDONED_SECONDS:
                other.unlink()
