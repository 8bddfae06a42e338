"""The run log: one line for each finished episode and method, appended as it ends."""

import json
import logging
import os
import secrets
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

from fsl_wfrm.errors import InputError

logger = logging.getLogger(__name__)

PATTERN = "episodes-*.jsonl"


@dataclass(frozen=True)
class Score:
    """One method's result on one episode."""

    dataset: str
    method: str
    index: int
    shots: tuple[int, ...]
    query: int
    correct: tuple[int, ...]
    """How many of each class's `query` images were labelled correctly."""
    seconds: float

    @property
    def accuracy(self) -> float:
        """In percent."""
        return 100 * sum(self.correct) / (self.query * len(self.correct))

    @property
    def key(self) -> tuple[str, str, int]:
        return self.dataset, self.method, self.index


class Log:
    """One launch's own file, so that a line torn by a kill is always the last of its file."""

    def __init__(self, folder: Path) -> None:
        launch = f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(4)}"
        self.path = folder / PATTERN.replace("*", launch)

    def append(self, score: Score) -> None:
        try:
            with self.path.open("a") as file:
                file.write(json.dumps({**asdict(score), "accuracy": score.accuracy}) + "\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from error


def read_scores(folder: Path) -> Iterator[Score]:
    for path in sorted(folder.glob(PATTERN)):
        lines = path.read_bytes().split(b"\n")
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            try:
                yield _parse(line)
            except (ValueError, KeyError, TypeError) as error:
                if number < len(lines):
                    raise InputError(
                        f"Line {number} of {path} is damaged. Delete that line, and run "
                        "`evaluate` again to redo its episode."
                    ) from error
                logger.info("Leaving out the unfinished last line of %s.", path)


def _parse(line: bytes) -> Score:
    fields = json.loads(line)
    score = Score(
        dataset=str(fields["dataset"]),
        method=str(fields["method"]),
        index=int(fields["index"]),
        shots=tuple(fields["shots"]),
        query=int(fields["query"]),
        correct=tuple(fields["correct"]),
        seconds=float(fields["seconds"]),
    )
    if not (score.query and score.correct and all(0 <= n <= score.query for n in score.correct)):
        raise ValueError("impossible counts")
    return score
