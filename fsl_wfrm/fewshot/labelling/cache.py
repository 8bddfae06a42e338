"""A pool's features on disk, so that no picture is encoded twice."""

import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fsl_wfrm.errors import InputError

Stamp = tuple[int, int]
"""A file's size, and when it was last changed."""

# Sketches have a table of their own, so that opening a project reads little else.
_TABLES = """
create table if not exists files (name text primary key, size int, changed int, digest text);
create table if not exists sketches (digest text primary key, numbers blob);
create table if not exists features (digest text primary key, numbers blob);
"""


class Cache:
    """Features are found by the digest of their pixels, which outlasts a rename or a copy."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._database = sqlite3.connect(path, check_same_thread=False)
        with self._transaction() as database:
            database.executescript(_TABLES)

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def known(self) -> Iterator[tuple[str, Stamp, str, Tensor]]:
        """The name, stamp, digest and sketch of each file that was read before."""
        with self._transaction() as database:
            rows = database.execute("select * from files join sketches using (digest)")
            for name, size, changed, digest, numbers in rows:
                yield name, (size, changed), digest, _tensor(numbers)

    def sketch(self, digest: str) -> Tensor | None:
        with self._transaction() as database:
            query = "select numbers from sketches where digest = ?"
            row = database.execute(query, [digest]).fetchone()
        return None if row is None else _tensor(row[0])

    def features(self, digests: Sequence[str]) -> Tensor:
        with self._transaction() as database:
            query = "select numbers from features where digest = ?"
            rows = [database.execute(query, [digest]).fetchone()[0] for digest in digests]
        return _tensor(b"".join(rows)).view(len(rows), -1)

    def add(
        self, files: Sequence[tuple[str, Stamp, str]], new: Mapping[str, tuple[Tensor, Tensor]]
    ) -> None:
        """Names with their stamps and digests, and the features and sketch of each new digest."""
        with self._transaction() as database:
            for name, stamp, digest in files:
                database.execute("replace into files values (?, ?, ?, ?)", [name, *stamp, digest])
            for digest, (features, sketch) in new.items():
                database.execute("replace into features values (?, ?)", [digest, _blob(features)])
                database.execute("replace into sketches values (?, ?)", [digest, _blob(sketch)])

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._database:
                yield self._database
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"{self._path} cannot be used: {error}. Free some space if the disk is full, or "
                "else delete the file. It holds only features, which are then encoded again."
            ) from error


def _blob(numbers: Tensor) -> bytes:
    return numbers.numpy().astype("<f4").tobytes()


def _tensor(blob: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(blob, "<f4").astype(np.float32))
