"""Classifying the image files that many callers hand in at once."""

import asyncio
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from fsl_wfrm.images.decoding import decode, squash
from fsl_wfrm.images.pixels import Pixels
from fsl_wfrm.model.predict import Floats, Prediction, Runner
from fsl_wfrm.runtime.parallel import core_count

_MOST_DECODERS = 8


class Overloaded(Exception):
    pass


class Service:
    """Some threads decode, and one runs the model on whatever is ready. Call it from one loop."""

    def __init__(self, runner: Runner, capacity: int) -> None:
        self.capacity, self.held = capacity, 0
        self._runner = runner
        self._decoders = ThreadPoolExecutor(min(core_count(), _MOST_DECODERS))
        self._model = ThreadPoolExecutor(1)
        self._ready: deque[tuple[Pixels, Future[dict[str, Floats]]]] = deque()

    @contextmanager
    def place(self) -> Iterator[None]:
        """One in the queue. Take it before receiving a file, so that those are bounded too."""
        if self.held >= self.capacity:
            raise Overloaded
        self.held += 1
        try:
            yield
        finally:
            self.held -= 1

    async def classify(self, content: bytes, name: str) -> Prediction:
        pixels = await asyncio.wrap_future(self._decoders.submit(self._read, content, name))
        outputs: Future[dict[str, Floats]] = Future()
        self._ready.append((pixels, outputs))
        self._model.submit(self._run_batch)
        return Prediction(name, 0, None, pixels, await asyncio.wrap_future(outputs))

    def _read(self, content: bytes, name: str) -> Pixels:
        return squash(decode(content, name, self._runner.decoding), self._runner.image_size)

    def _run_batch(self) -> None:
        """It is called once for each image, and an earlier call may have taken them all."""
        count = min(len(self._ready), self._runner.batch_size)
        taken = [self._ready.popleft() for _ in range(count)]
        batch = [(pixels, own) for pixels, own in taken if own.set_running_or_notify_cancel()]
        if not batch:
            return
        try:
            outputs = self._runner.run(np.stack([pixels for pixels, _ in batch]))
        except Exception as error:
            for _, own in batch:
                own.set_exception(error)
            return
        for index, (_, own) in enumerate(batch):
            own.set_result({name: rows[index] for name, rows in outputs.items()})
