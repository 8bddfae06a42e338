"""What an open project does in the background: it encodes, and keeps its model up to date."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fsl_wfrm.errors import DivergenceError, InputError
from fsl_wfrm.fewshot.labelling.project import LabelProject

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 10
"""The model is fitted again after so long a pause. Sooner, it would slow the next label down."""
_RETRY_SECONDS = 10
_NAP_SECONDS = 0.05


class Worker:
    def __init__(self, project: LabelProject) -> None:
        self.project = project
        self._due: dict[Callable[[], float], float] = {self._save: 0, self._encode: 0}
        self._errors: dict[Callable[[], float], str] = {}
        self._callers: list[object] = []
        self._pace: deque[tuple[float, int]] = deque(maxlen=30)
        self._revision = project.journal.revision

    @property
    def errors(self) -> list[str]:
        """What is holding up the work, which is tried again now and then."""
        return list(self._errors.values())

    @property
    def seconds_left(self) -> float | None:
        pace = list(self._pace)
        if len(pace) < 3 or pace[0][1] == pace[-1][1]:
            return None
        (start, before), (end, left) = pace[0], pace[-1]
        return left * (end - start) / (before - left)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the cores to work that a person is waiting for."""
        self._callers.append(None)
        try:
            yield
        finally:
            self._callers.pop()

    def run(self, stop: threading.Event) -> None:
        """Only a backbone that cannot be loaded raises, since labels are safe from the rest."""
        self.project.prepare()
        while not stop.is_set():
            now = time.monotonic()
            if self.project.journal.revision != self._revision:
                self._revision = self.project.journal.revision
                self._due[self._save] = now + _QUIET_SECONDS
            jobs = [job for job, time_due in self._due.items() if time_due <= now]
            if self._callers or not jobs:
                stop.wait(_NAP_SECONDS)
            else:
                self._attempt(jobs[0])

    def _attempt(self, job: Callable[[], float]) -> None:
        try:
            wait = job()
            self._errors.pop(job, None)
        except (InputError, DivergenceError, OSError) as error:
            if self._errors.get(job) != str(error):
                logger.warning("%s", error)
            self._errors[job], wait = str(error), _RETRY_SECONDS
        self._due[job] = time.monotonic() + wait

    def _save(self) -> float:
        """Each job returns the seconds until its next turn."""
        if self.project.is_model_due:
            self.project.save_model()
        return _QUIET_SECONDS

    def _encode(self) -> float:
        left = self.project.encode(self.project.batch_size)
        self._pace.append((time.monotonic(), left))
        return 0 if left else math.inf
