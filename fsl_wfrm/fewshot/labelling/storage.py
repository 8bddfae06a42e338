"""A project's folder: its lock, its settings and its list of labels."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fsl_wfrm.errors import InputError, require_format
from fsl_wfrm.images.folders import is_junk
from fsl_wfrm.report.tables import csv_line
from fsl_wfrm.runtime.atomic import replacing

logger = logging.getLogger(__name__)

FORMAT = "fsl-wfrm-project"
FORMAT_VERSION = 1


@lru_cache(maxsize=2**14)  # Every action writes the whole list.
def relative(path: Path, start: Path) -> str:
    """So that things which are moved together still find each other. `start` is resolved."""
    if path.anchor != start.anchor:  # Another drive.
        return path.as_posix()
    return Path(os.path.relpath(path, start)).as_posix()


class Storage:
    def __init__(self, root: Path) -> None:
        self.root = root = root.resolve()
        self.actions, self.labels = root / "actions.jsonl", root / "labels.csv"
        self.model, self._manifest = root / "model.safetensors", root / "project.json"
        self.notices: list[str] = []
        """What the user should know of these files."""
        is_taken = root.is_file() or any(not is_junk(path.name) for path in root.glob("*"))
        if is_taken and not self._manifest.is_file():
            raise InputError(
                f"{root} exists and is not a project. Give --out a new or empty folder. To go on "
                "from labels that you have, add --labels."
            )
        self._read_manifest()  # Before anything is written in a folder that may be another's.
        root.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(root / ".lock", thread_local=False)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"{root} is already open. Use the address that was printed then, or stop that "
                "process first."
            ) from None
        self.settings = self._read_manifest()
        if not self._manifest.exists():
            self.update()
        if not self.actions.exists() and self.labels.exists():
            self.close()
            raise InputError(
                f"{self.actions} is missing. Restore it, or start a new project with --labels "
                f"{self.labels}."
            )
        self.actions.touch()

    @property
    def is_open(self) -> bool:
        return self._lock.is_locked

    def require_open(self) -> None:
        if not self.is_open:
            raise InputError(f"{self.root} has been closed. Open it again.")

    def close(self) -> None:
        self._lock.release()

    def update(self, **settings: Any) -> None:
        changed = self.settings | settings
        with replacing(self._manifest) as temporary:
            temporary.write_text(json.dumps(changed, indent=2) + "\n")
        self.settings = changed

    def write_labels(self, labels: Mapping[Path, str]) -> None:
        """A list that someone else has changed is set aside, and never written over."""
        rows = sorted((relative(path, self.root), label) for path, label in labels.items())
        content = "".join(csv_line(row) + "\n" for row in [("path", "label"), *rows]).encode()
        ours = [_digest(content)]
        if self.labels.exists():
            found = _digest(self.labels.read_bytes())
            if found in ours:
                return
            if found in self.settings.get("lists", ()):
                ours.append(found)  # A kill may come before the new list takes its place.
            else:
                self._set_aside()
        self.update(lists=ours)
        with replacing(self.labels) as temporary:
            temporary.write_bytes(content)

    def _set_aside(self) -> None:
        names = (self.root / f"labels-edited-{number}.csv" for number in count(1))
        kept = self.labels.rename(next(path for path in names if not path.exists()))
        self.notices.append(
            f"labels.csv was edited outside the project, and that version is now {kept.name}. To "
            f"take its labels in, start again with --labels {kept}."
        )
        logger.warning(self.notices[-1])

    def _read_manifest(self) -> dict[str, Any]:
        if not self._manifest.exists():
            return {"format": FORMAT, "format_version": FORMAT_VERSION}
        try:
            manifest = json.loads(self._manifest.read_bytes())
        except ValueError:
            manifest = None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise InputError(
                f"{self._manifest} is damaged, or is not fsl-wfrm's. Give --out a new folder. To "
                "go on from labels that you have, add --labels."
            )
        require_format(self._manifest, manifest.get("format_version"), FORMAT_VERSION)
        return manifest


def _digest(content: bytes) -> str:
    # Git may have changed the lines' ends.
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]
