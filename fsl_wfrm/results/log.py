"""The run log: one line for each finished episode or training, appended as it ends."""

import hashlib
import json
import logging
import math
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from fsl_wfrm.errors import InputError
from fsl_wfrm.results.manifest import FILE_NAME, Manifest
from fsl_wfrm.results.migrations import as_hashed

logger = logging.getLogger(__name__)

EPISODES, TRIALS = PATTERNS = ("episodes-*.jsonl", "trials-*.jsonl")

Record = TypeVar("Record", "Score", "Trial")


@dataclass(frozen=True)
class Score:
    """One method's result on one episode."""

    dataset: str
    method: str
    index: int
    shots: tuple[int, ...]
    query: int | tuple[int, ...]
    """Under the all-way protocol, each class has its own number."""
    correct: tuple[int, ...]
    """How many of each class's `query` images were labelled correctly."""
    seconds: float
    features: dict[str, Any] | None = field(default=None, repr=False, compare=False)
    """Of episode 0's queries, for plotting."""

    @property
    def queries(self) -> tuple[int, ...]:
        return self.query if isinstance(self.query, tuple) else (self.query,) * len(self.correct)

    @property
    def accuracy(self) -> float:
        """In percent."""
        return 100 * sum(self.correct) / sum(self.queries)

    @property
    def key(self) -> tuple[str, str, int]:
        return self.dataset, self.method, self.index


@dataclass(frozen=True)
class Trial:
    """One configuration of a method, trained from one seed and scored on one target domain."""

    dataset: str
    method: str
    index: int
    """Of the seed, counting from the run's first."""
    configuration: int
    values: dict[str, Any]
    """The settings that a list or a search gave this configuration."""
    criterion: float | None = None
    """The accuracy that selection goes by. None if the training diverged."""
    step: int = 0
    correct: int = 0
    total: int = 0
    seconds: float = 0.0
    curves: dict[str, Any] | None = None
    features: dict[str, Any] | None = None
    copies: int = 0
    """How many of the `total` images are also in a source. Runs before format 6 did not count."""

    @property
    def accuracy(self) -> float | None:
        """On the target, in percent."""
        return 100 * self.correct / self.total if self.total else None

    @property
    def key(self) -> tuple[str, str, int, int]:
        return self.dataset, self.method, self.index, self.configuration

    @property
    def merit(self) -> tuple[float, int]:
        """The highest is selected. A tie goes to the earlier configuration."""
        return -math.inf if self.criterion is None else self.criterion, -self.configuration


def reached(scores: Iterable[Score | Trial]) -> dict[str, dict[str, int]]:
    """For each dataset and method, the count of episodes or seeds up to its last score."""
    counts: dict[str, dict[str, int]] = {}
    for score in sorted(scores, key=lambda score: score.index):
        counts.setdefault(score.dataset, {})[score.method] = score.index + 1
    return counts


def once_each(records: Iterable[Record]) -> tuple[Record, ...]:
    """In order, and the first of any that were made twice."""
    unique = {record.key: record for record in reversed(list(records))}
    return tuple(unique[key] for key in sorted(unique))


def new_log(folder: Path, pattern: str = EPISODES) -> Path:
    """One launch's own file, so that a line torn by a kill is always the last of its file."""
    launch = f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(4)}"
    return folder / pattern.replace("*", launch)


def append_line(log: Path, line: str) -> None:
    try:
        with log.open("a") as file:
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(log)) from error


def stamp(manifest: Manifest, dataset: str, method: str) -> str | None:
    """A digest of all that a line's score depends on. None if the run has no such row."""

    def plain(value: Any) -> Any:  # As in `differences`, a null is as absent, and 1 as 1.0.
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items() if item is not None}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return int(value) if isinstance(value, int | float) and value % 1 == 0 else value

    if dataset not in manifest.datasets or method not in manifest.methods:
        return None
    parts = manifest.settings, manifest.datasets[dataset], as_hashed(manifest.methods[method])
    return hashlib.sha256(json.dumps(plain(parts), sort_keys=True).encode()).hexdigest()[:16]


def as_line(score: Score | Trial, manifest: Manifest) -> str:
    fields = {**asdict(score), "accuracy": score.accuracy}
    if isinstance(score, Score) and score.features is None:
        del fields["features"]
    return json.dumps(fields | {"stamp": stamp(manifest, score.dataset, score.method)}) + "\n"


def read_scores(folder: Path) -> Iterator[Score]:
    return _read(folder, EPISODES, _parse, "`evaluate` again to redo its episode")


def read_trials(folder: Path) -> Iterator[Trial]:
    return _read(folder, TRIALS, _parse_trial, "`dg` again to redo its training")


def _read(
    folder: Path, pattern: str, parse: Callable[[Any], Record], remedy: str
) -> Iterator[Record]:
    for path in sorted(folder.glob(pattern)):
        lines = path.read_bytes().split(b"\n")
        # Read second, because a launch that is under way writes run.json before its lines.
        expected = cache(partial(stamp, Manifest.read(folder)))
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            try:
                record = parse(fields := json.loads(line))
            except (ValueError, KeyError, TypeError) as error:
                if number < len(lines):
                    raise InputError(
                        f"Line {number} of {path} is damaged. Delete that line, and run {remedy}."
                    ) from error
                logger.info("Leaving out the unfinished last line of %s.", path)
                continue
            found, wanted = fields.get("stamp"), expected(record.dataset, record.method)
            if found and wanted and found != wanted:  # Version 4 and earlier have no stamps.
                raise InputError(
                    f"{path} was made with another seed, or other settings, than {FILE_NAME} "
                    f"gives. Move it out of the folder, or restore {FILE_NAME} if that was edited."
                )
            yield record


def _parse(fields: dict[str, Any]) -> Score:
    query = fields["query"]
    score = Score(
        dataset=str(fields["dataset"]),
        method=str(fields["method"]),
        index=int(fields["index"]),
        shots=tuple(fields["shots"]),
        query=tuple(map(int, query)) if isinstance(query, list) else int(query),
        correct=tuple(fields["correct"]),
        seconds=float(fields["seconds"]),
        features=fields.get("features"),
    )
    counts = zip(score.correct, score.queries, strict=True)
    if not (any(score.queries) and all(0 <= right <= asked for right, asked in counts)):
        raise ValueError("impossible counts")
    return score


def _parse_trial(fields: dict[str, Any]) -> Trial:
    counts = {k: int(fields[k]) for k in ("index", "configuration", "step", "correct", "total")}
    trial = Trial(
        dataset=str(fields["dataset"]),
        method=str(fields["method"]),
        values=dict(fields["values"]),
        criterion=None if fields["criterion"] is None else float(fields["criterion"]),
        seconds=float(fields["seconds"]),
        curves=fields["curves"],
        features=fields["features"],
        copies=int(fields.get("copies", 0)),
        **counts,
    )
    if not 0 <= trial.correct <= trial.total or (trial.criterion is None) != (trial.total == 0):
        raise ValueError("impossible counts")
    return trial
