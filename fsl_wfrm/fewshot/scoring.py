"""Scoring methods on one dataset's episodes."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fsl_wfrm.adapters.vit import UNADAPTED, Encoder
from fsl_wfrm.episodes import Episode, Store
from fsl_wfrm.episodes.images import paper_pixels, squash
from fsl_wfrm.episodes.parallel import map_ahead
from fsl_wfrm.errors import DivergenceError
from fsl_wfrm.fewshot.chunks import Chunking
from fsl_wfrm.fewshot.finetune import encode, fine_tune, fit_frozen
from fsl_wfrm.fewshot.methods import Method
from fsl_wfrm.progress import Meter
from fsl_wfrm.results.log import Score

# Episodes being decoded while one is fitted. At size 224, each is up to 150 MB, or 600 MB in
# the paper's floating-point pixels.
_EPISODES_AHEAD = {"cpu": 1, "cuda": 6}


@dataclass(frozen=True)
class Task:
    """An episode, and the methods that have yet to be scored on it."""

    episode: Episode
    methods: Mapping[str, Method]
    seed: int

    @property
    def images(self) -> tuple[int, ...]:
        return self.episode.support_images + self.episode.query_images

    @property
    def has_frozen(self) -> bool:
        return any(method.adapter is None for method in self.methods.values())

    @property
    def tuned(self) -> list[Method]:
        return [method for method in self.methods.values() if method.adapter is not None]


def count_passes(tasks: Sequence[Task]) -> int:
    """The work ahead, in passes of an image through the backbone: episodes vary a hundredfold."""
    frozen = {image for task in tasks if task.has_frozen for image in task.images}
    return len(frozen) + sum(
        len(task.episode.support_images) * (2 * method.schedule.steps + 1) + len(task.images)
        for task in tasks
        for method in task.tuned
    )


class Scorer:
    """Works through tasks in order. Frozen methods share one encoding of each image."""

    def __init__(
        self,
        store: Store,
        tasks: Sequence[Task],
        encoder: Encoder,
        max_memory: int | None,
        meter: Meter,
        paper: bool,
    ) -> None:
        self.store, self.tasks, self.encoder = store, tasks, encoder
        self.max_memory, self.meter, self.paper = max_memory, meter, paper
        self._features: dict[int, np.ndarray] = {}
        self._uses = Counter(image for task in tasks if task.has_frozen for image in task.images)

    def __iter__(self) -> Iterator[Score]:
        ahead = _EPISODES_AHEAD[self.encoder.device.type]
        with closing(map_ahead(self._decode, self._wanted(), ahead)) as decoded:
            for number, (task, (indices, pixels)) in enumerate(
                zip(self.tasks, decoded, strict=True), start=1
            ):
                where = f"{self.store.name}, episode {number}/{len(self.tasks)}"
                yield from self._score(task, indices, pixels, where)

    def _wanted(self) -> Iterator[Sequence[int]]:
        """The images whose pixels each task needs."""
        encoded: set[int] = set()
        for task in self.tasks:
            yield task.images if task.tuned else [i for i in task.images if i not in encoded]
            if task.has_frozen:
                encoded.update(task.images)

    def _decode(self, indices: Sequence[int]) -> tuple[Sequence[int], Tensor]:
        size = self.encoder.image_size
        shape, dtype = ((3, size, size), "float32") if self.paper else ((size, size, 3), "uint8")
        pixels, resize = (
            np.empty((len(indices), *shape), dtype),
            paper_pixels if self.paper else squash,
        )
        for row, index in enumerate(indices):
            pixels[row] = resize(self.store.image(index), size)
        return indices, torch.from_numpy(pixels)

    def _score(
        self, task: Task, indices: Sequence[int], pixels: Tensor, where: str
    ) -> Iterator[Score]:
        episode, support = task.episode, len(task.episode.support_images)
        labels = torch.tensor(episode.support_labels)
        tokens = features = None
        for name, method in task.methods.items():
            start = time.perf_counter()
            self.meter.note = f"{where}, {name}"
            self.meter.advance(0)
            try:
                if method.adapter is None:
                    if features is None:
                        features = self._frozen_features(task, indices, pixels)
                    logits = fit_frozen(method, features[:support], labels).logits(
                        features[support:]
                    )
                else:
                    if tokens is None:
                        chunking = Chunking.plan(self.encoder, UNADAPTED, self.max_memory)
                        tokens = chunking.map(self.encoder.embed, pixels[:support])
                    logits = self._tuned_logits(method, task, tokens, labels, pixels[support:])
            except DivergenceError as error:
                raise DivergenceError(
                    f'{name} failed on episode {episode.index} of "{self.store.name}". {error}'
                ) from error
            hits = logits.argmax(dim=1).cpu() == torch.tensor(episode.query_labels)
            yield Score(
                dataset=self.store.name,
                method=name,
                index=episode.index,
                shots=episode.shots,
                query=episode.query,
                correct=tuple(hits.view(episode.way, episode.query).sum(dim=1).tolist()),
                seconds=round(time.perf_counter() - start, 4),
            )

    def _tuned_logits(
        self, method: Method, task: Task, tokens: Tensor, labels: Tensor, queries: Tensor
    ) -> Tensor:
        fitted = fine_tune(
            self.encoder,
            method,
            tokens,
            labels,
            seed=task.seed,
            max_memory=self.max_memory,
            on_step=lambda: self.meter.advance(2 * len(tokens)),
        )
        logits = fitted.logits(encode(self.encoder, queries, fitted.adaptation, self.max_memory))
        self.meter.advance(len(tokens) + len(task.images))
        return logits

    def _frozen_features(self, task: Task, indices: Sequence[int], pixels: Tensor) -> Tensor:
        """The task's unadapted features. Each is kept until its last episode, and no longer."""
        rows = [row for row, index in enumerate(indices) if index not in self._features]
        if rows:
            fresh = encode(self.encoder, pixels[rows], max_memory=self.max_memory).cpu().numpy()
            self._features |= {indices[row]: f.copy() for row, f in zip(rows, fresh, strict=True)}
            self.meter.advance(len(rows))
        features = np.stack([self._features[index] for index in task.images])
        for index in task.images:
            self._uses[index] -= 1
            if not self._uses[index]:
                del self._uses[index], self._features[index]
        return torch.from_numpy(features)
