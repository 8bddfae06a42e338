"""Opening a store, or a source that has not been converted to one."""

import os
import re
import tempfile
import weakref
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from fsl_wfrm.episodes.sampling import ALL_WAY
from fsl_wfrm.episodes.store import Store, is_hdf5
from fsl_wfrm.errors import InputError
from fsl_wfrm.images.labelled import is_list
from fsl_wfrm.runtime.progress import OnProgress, ignore_progress

ARRAY_SUFFIXES = (".pkl", ".pickle", ".npz")
"""Benchmarks come in such files, which are read from their folder."""
SPLIT_FILE_PREFIX = "split_zhou_"


def open_store(path: str | os.PathLike[str], progress: OnProgress = ignore_progress) -> Store:
    """Open the store at `path`, or any source of `convert` as if it had been converted.

    A source gives the images and fingerprint that `convert birds/ birds.h5` would. It is
    copied into the system's temporary folder, and the copy goes when the store is closed.
    `progress` is called as images are copied.
    """
    path = Path(path)
    return _Converted(path, progress) if _is_source(path) else Store(path)


def is_split_file(path: Path) -> bool:
    return path.is_file() and path.match(f"{SPLIT_FILE_PREFIX}*.json")


def source_for(protocol: str, path: Path) -> Path:
    """Under the all-way protocol, a folder stands for the split file of CoOp's that it holds."""
    if protocol != ALL_WAY or not path.is_dir():
        return path
    found = sorted(filter(is_split_file, path.iterdir()))
    if len(found) > 1:
        raise InputError(f"{path} has several split files. Give one, such as {found[0]}.")
    return found[0] if found else path


def require_outside(out: str | os.PathLike[str], sources: Iterable[str | os.PathLike[str]]) -> None:
    """What is written inside a source would be read as a class of it when the run resumes."""
    spellings = Path(os.path.abspath(out)), Path(out).resolve()  # noqa: PTH100 (Links stay.)
    around = {folder.resolve() for path in spellings for folder in (path, *path.parents)}
    for source in map(Path, sources):
        if source.is_dir() and source.resolve() in around:
            raise InputError(
                f"{out} is inside the dataset {source}, whose folders are read as classes. "
                "Choose an --out outside it."
            )


def _is_source(path: Path) -> bool:
    if path.suffix in (".h5", ".hdf5") and not path.is_dir():
        return False
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if not path.is_file():
        return path.is_dir()
    is_zip = path.suffix.lower() == ".zip" or zipfile.is_zipfile(path)
    lists_images = is_list(path) or is_split_file(path)
    return not is_hdf5(path) and (is_zip or lists_images or path.suffix in ARRAY_SUFFIXES)


class _Converted(Store):
    """Its file has no name, so that even a killed process leaves nothing behind."""

    def __init__(self, source: Path, progress: OnProgress) -> None:
        from fsl_wfrm.episodes.convert import convert_temporarily  # Slow to import.

        self.path = source
        with ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            try:
                convert_temporarily(source, file, progress)
            except InputError as error:
                raise InputError(f"{error}{_advice(source, str(error))}") from error
            except OSError as error:
                if error.filename != tempfile.gettempdir():
                    raise
                raise InputError(
                    f"{source} cannot be copied into {error.filename}: {error.strerror}. Set "
                    "TMPDIR to a folder with room, or make a store with `fsl-wfrm convert`."
                ) from error
            self._open(file)
            stack.callback(self._file.close)
            self._release = weakref.finalize(self, stack.pop_all().close)

    def close(self) -> None:
        self._release()

    def __reduce__(self) -> tuple[type["_Converted"], tuple[Path, OnProgress]]:  # type: ignore[override]
        """Another process makes its own copy."""
        return type(self), (self.path.absolute(), ignore_progress)


def _advice(source: Path, message: str) -> str:
    if source.is_dir() and (store := min(source.glob("*.h5"), default=None)):
        return f" To use the stores in it, give the path of each, such as {store}."
    if re.search(r" --[a-z]", message):
        return f" The flags are those of `fsl-wfrm convert {source} STORE.h5`, so run that first."
    return ""
