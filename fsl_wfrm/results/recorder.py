"""Adding scores to a run folder that other workers may be adding to as well."""

import errno
import json
import logging
import re
import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from fsl_wfrm.errors import InputError
from fsl_wfrm.results import log
from fsl_wfrm.results.domains import DomainRun
from fsl_wfrm.results.log import Score, Trial
from fsl_wfrm.results.manifest import FILE_NAME, Manifest
from fsl_wfrm.version import __version__

logger = logging.getLogger(__name__)

_CHECKPOINT = re.compile(r"\.?[0-9a-f]{32}\.pt(\..+\.(partial|lock))?")


class Recorder:
    """Starts a run in `folder`, or extends the one that is there. Work inside its `with` block."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file. Give --out a folder for the run.")
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._manifest = folder, manifest
        self.settings = manifest.settings
        self._log = log.new_log(folder, log.TRIALS if manifest.is_dg else log.EPISODES)
        self.lock = _lock_of(folder)
        self._stored: dict[tuple[str, str], Manifest] = {}
        self._join()

    def __enter__(self) -> Self:
        """Wait for any launch that is doing the same work, and leave out what it has done."""
        manifest = self._manifest
        shards = [launch.get("shard") for launch in manifest.launches]
        work = json.dumps([manifest.datasets, manifest.methods, shards], sort_keys=True)
        self._turn = FileLock(self.folder / f".lock-{zlib.crc32(work.encode()):08x}")
        if isinstance(self.lock, FileLock):
            try:
                self._turn.acquire(blocking=False)
            except Timeout:
                logger.warning("The same work is under way in %s. Waiting for it.", self.folder)
                self._turn.acquire()
                self._join()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None and self._manifest.is_dg:
                self._remove_spent_checkpoints()
        finally:
            self._turn.release()

    def append(self, score: Score | Trial) -> None:
        pair = score.dataset, score.method
        if pair in self._stored:
            log.append_line(self._log, log.as_line(score, self._stored[pair]))
            return
        # Until it has a score, another launch may have replaced this part of the manifest.
        with self.lock:
            stored = self.require_unchanged()
            if score.method not in stored.planned.get(score.dataset, {}):
                stored = stored.merged(self._manifest)
                stored.write(self.folder)
            log.append_line(self._log, log.as_line(score, stored))
        self._stored[pair] = stored

    def require_unchanged(self) -> Manifest:
        """The stored manifest, unless another launch has replaced it with a different one."""
        stored = Manifest.read(self.folder)
        self._require_same(stored)
        return stored

    def _join(self) -> None:
        folder = self.folder
        with self.lock:
            is_new = not (folder / FILE_NAME).exists()
            if is_new and any(any(folder.glob(pattern)) for pattern in log.PATTERNS):
                raise InputError(
                    f"{folder} has scores but no {FILE_NAME}. Restore it, or change --out."
                )
            scores: list[Score | Trial] = [*log.read_scores(folder), *log.read_trials(folder)]
            (self._manifest if is_new else self._joined(scores)).write(folder)
        self.done: set[tuple[Any, ...]] = {score.key for score in scores}

    def _joined(self, scores: Sequence[Score | Trial]) -> Manifest:
        existing = Manifest.read(self.folder)
        if existing.differences(self._manifest):
            # Settings bind only once they have made a score, so a failed start can be corrected.
            if not scores:
                return self._manifest
            existing = existing.only({score.key[:2] for score in scores})
            self._require_same(existing)
        joined = existing.merged(self._manifest)
        # The latest request stands, so that a mistyped count is not missed for ever.
        done = log.reached(scores)
        for dataset, counts in self._manifest.planned.items():
            for method, count in counts.items():
                joined.planned[dataset][method] = max(count, done.get(dataset, {}).get(method, 0))
        return joined

    def _require_same(self, existing: Manifest) -> None:
        differences = existing.differences(self._manifest)
        if not differences:
            return
        remedy = "The first of each pair is that run's. Use its settings, or another --out."
        releases = {launch.get("versions", {}).get("fsl-wfrm") for launch in existing.launches}
        if releases - {__version__}:
            remedy += (
                " Another release began it, and what has been corrected since cannot be extended: "
                "leave that out, or use another --out. CHANGELOG.md lists the corrections."
            )
        raise InputError(
            f"The run in {self.folder} was made differently from this one: "
            f"{'; '.join(differences)}. {remedy}"
        )

    def _remove_spent_checkpoints(self) -> None:
        """Those of a finished run, as a kill or a corrected setting leaves them."""
        with self.lock:  # A launch that is still training has added to the plan, under this lock.
            if DomainRun(Manifest.read(self.folder), log.read_trials(self.folder)).is_finished():
                for path in self.folder.glob("checkpoints/*"):
                    if _CHECKPOINT.fullmatch(path.name):
                        path.unlink(missing_ok=True)


def _lock_of(folder: Path) -> AbstractContextManager[object]:
    try:
        with (lock := FileLock(folder / ".lock")):
            return lock
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        logger.warning(
            "%s cannot be locked. Start no different run in it at the same time.", folder
        )
        return nullcontext()
