"""Writing a store. docs/formats.md describes the layout."""

import hashlib
import io
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from fsl_wfrm.episodes.spec import DatasetSpec
from fsl_wfrm.episodes.store import FORMAT, FORMAT_VERSION
from fsl_wfrm.runtime.atomic import replacing

_IMAGE_CHUNK = 2**16
_OFFSET_CHUNK = 2**10
_WRITE_BYTES = 2**23


def write_store(
    path: Path | IO[bytes], spec: DatasetSpec | Callable[[], DatasetSpec], images: Iterable[bytes]
) -> None:
    """Stream encoded images, class by class, into a store that appears only when it is whole.

    `spec` may be a function, to be called once the images are all written and counted. `path` may
    be an open temporary file.
    """
    digest = hashlib.sha256()
    name = str(path) if isinstance(path, Path) else tempfile.gettempdir()
    with _disk(path) as disk:
        # Format 1.10 checksums HDF5's own records; Fletcher-32 covers the data.
        with h5py.File(disk, "w", libver=("v110", "v110")) as file:
            data = _growing(file, "images", np.uint8, _IMAGE_CHUNK)
            offsets = _growing(file, "offsets", np.int64, _OFFSET_CHUNK)
            _append(offsets, np.zeros(1, np.int64))
            for batch in _batches(images):
                for image in batch:
                    digest.update(len(image).to_bytes(8, "little") + image)
                _append(offsets, len(data) + np.cumsum([len(image) for image in batch]))
                _append(data, np.frombuffer(b"".join(batch), np.uint8))
                file.flush()
                disk.raise_failure(name)

            spec = spec() if callable(spec) else spec
            if len(offsets) - 1 != spec.starts[-1]:
                raise ValueError(f"Expected {spec.starts[-1]} images, but got {len(offsets) - 1}.")
            header = asdict(spec)
            # Fingerprints from before there were these two keys must stay valid.
            del header["image_splits"]
            if not spec.decoding:
                del header["decoding"]
            digest.update(json.dumps(header | {"name": ""}, sort_keys=True).encode())
            if spec.image_splits:
                header["image_splits"] = spec.image_splits
            encoded = np.frombuffer(json.dumps(header).encode(), np.uint8)
            file.create_dataset("spec", data=encoded, fletcher32=True)
            # Fixed-length strings lie inside the checksummed records.
            file.attrs["format"] = np.bytes_(FORMAT)
            file.attrs["format_version"] = FORMAT_VERSION
            file.attrs["fingerprint"] = np.bytes_(digest.hexdigest())
        disk.raise_failure(name)


class _Disk(io.FileIO):
    """Keeps a full disk from HDF5, which cannot close a file after a failed write and may crash."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest and self.failure is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = OSError(error.errno, error.strerror)
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = OSError(error.errno, error.strerror)
            return size or 0

    def raise_failure(self, name: str) -> None:
        if self.failure is not None:
            raise OSError(self.failure.errno, self.failure.strerror, name)


@contextmanager
def _disk(path: Path | IO[bytes]) -> Iterator[_Disk]:
    if isinstance(path, Path):
        with replacing(path, "a store", alone=True) as temporary, _Disk(temporary, "r+") as disk:
            yield disk
    else:
        with _Disk(path.fileno(), "r+", closefd=False) as disk:
            yield disk


def _growing(file: h5py.File, name: str, dtype: type, chunk: int) -> h5py.Dataset:
    return file.create_dataset(name, (0,), dtype, maxshape=(None,), chunks=chunk, fletcher32=True)


def _append(dataset: h5py.Dataset, values: np.ndarray) -> None:
    start = len(dataset)
    dataset.resize((start + len(values),))
    dataset[start:] = values


def _batches(images: Iterable[bytes]) -> Iterator[list[bytes]]:
    batch, size = [], 0
    for image in images:
        batch.append(image)
        size += len(image)
        if size >= _WRITE_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
