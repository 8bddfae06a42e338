"""Scoring methods on one dataset's episodes."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fsl_wfrm.adapters.weights import AllWeights
from fsl_wfrm.backbones.encoder import Encoder
from fsl_wfrm.episodes import Episode, Store
from fsl_wfrm.errors import DivergenceError
from fsl_wfrm.fewshot.evaluation.noise import mislabel
from fsl_wfrm.fewshot.evaluation.wholesplit import WholeSplit
from fsl_wfrm.fewshot.finetune import Fitted, fine_tune
from fsl_wfrm.fewshot.frozen import FrozenPass
from fsl_wfrm.fewshot.methods.instant import Instant
from fsl_wfrm.fewshot.methods.method import Method
from fsl_wfrm.images.decoding import paper_pixels, squash
from fsl_wfrm.results.features import NAMED_CLASSES, principal_components
from fsl_wfrm.results.log import Score
from fsl_wfrm.runtime.devices import is_gpu
from fsl_wfrm.runtime.memory import spare_bytes, workers_on
from fsl_wfrm.runtime.parallel import map_ahead
from fsl_wfrm.runtime.progress import Meter

_PLOTTED_QUERIES = 20
# Frozen features kept between episodes take at most this, or a quarter of the spare memory.
_CACHE_BYTES = 2 * 10**9
_RESIZERS: dict[str, Callable[[Image.Image, int], np.ndarray]] = {
    "squash": squash,
    "bilinear": partial(squash, interpolation=Image.Resampling.BILINEAR),
    "paper": paper_pixels,
}
"""By the name that a run records."""


@dataclass(frozen=True)
class Task:
    """An episode, and the methods that have yet to be scored on it."""

    episode: Episode
    methods: Mapping[str, Method]
    seed: int
    label_noise: float = 0.0

    @property
    def labels(self) -> tuple[int, ...]:
        """The support's, as every method is told them."""
        return mislabel(self.episode.support_labels, self.label_noise, self.seed)

    @property
    def images(self) -> tuple[int, ...]:
        """Those that are in memory together. A whole split goes through in batches."""
        queries = () if self.episode.is_all_way else self.episode.query_images
        return self.episode.support_images + queries

    @property
    def has_frozen(self) -> bool:
        return any(method.adapter is None for method in self.methods.values())

    @property
    def tuned(self) -> list[Method]:
        return [method for method in self.methods.values() if method.adapter is not None]

    def passes_a_step(self, method: Method) -> int:
        """Forwards and backwards, and once more where every matrix needs its own gradient."""
        copies = 2 if method.views and method.views.clean_prototypes else 1
        passes = 3 if isinstance(method.adapter, AllWeights) else 2
        return len(self.episode.support_images) * copies * passes

    def other_passes(self, method: Method) -> int:
        """Starting the adapter, then encoding every image, which a blend does twice."""
        support, queries = len(self.episode.support_images), len(self.episode.query_images)
        return support + (support + queries) * (2 if method.blend else 1)


def count_passes(tasks: Sequence[Task]) -> int:
    """The work ahead, in passes of an image through the backbone: episodes vary a hundredfold."""
    frozen = {image for task in tasks if task.has_frozen for image in task.images}
    frozen.update(next((task.episode.query_images for task in tasks if task.has_frozen), ()))
    return len(frozen) + sum(
        method.schedule.steps * task.passes_a_step(method) + task.other_passes(method)
        for task in tasks
        for method in task.tuned
    )


def episodes_ahead(device: torch.device) -> int:
    """How many are decoded while one is fitted.

    At size 224, each is up to 150 MB, or 600 MB in the paper's floating-point pixels.
    """
    return max(1, 6 // workers_on(device)) if is_gpu(device) else 1


def pixels_of(store: Store, indices: Sequence[int], size: int, resize: str = "squash") -> Tensor:
    is_float = resize == "paper"
    shape, dtype = ((3, size, size), "float32") if is_float else ((size, size, 3), "uint8")
    pixels = np.empty((len(indices), *shape), dtype)
    for row, index in enumerate(indices):
        pixels[row] = _RESIZERS[resize](store.image(index), size)
    return torch.from_numpy(pixels)


class Scorer:
    """Works through tasks in order. Frozen methods share one encoding of each image."""

    def __init__(
        self,
        store: Store,
        tasks: Sequence[Task],
        encoder: Encoder,
        max_memory: int | None,
        meter: Meter,
        resize: str = "squash",
        names: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`names` has each class's embedding, if a method reads those."""
        self.store, self.tasks, self.encoder = store, tasks, encoder
        self.max_memory, self.meter, self.resize = max_memory, meter, resize
        self.names = names
        self._features: dict[int, np.ndarray] = {}
        self._counted: set[int] = set()
        heads = (method.head for task in tasks for method in task.methods.values())
        self._frozen = FrozenPass(encoder, any(isinstance(h, Instant) for h in heads), max_memory)
        spare = spare_bytes(
            torch.device("cpu"), max_memory if encoder.device.type == "cpu" else None
        )
        row = self._frozen.columns * encoder.stream_dtype.itemsize
        self._capacity = min(_CACHE_BYTES, spare // 4) // row
        shared = tasks[0].episode.query_images if tasks and tasks[0].episode.is_all_way else ()
        self._whole = WholeSplit(shared, lambda batch: self._decode(batch)[1], self._encode)

    def __iter__(self) -> Iterator[Score]:
        ahead = episodes_ahead(self.encoder.device)
        decoded = map_ahead(self._decode, self._wanted(), ahead)
        with closing(decoded), closing(self._whole):
            for number, (task, (indices, pixels), (_, kept)) in enumerate(
                zip(self.tasks, decoded, self._caching(), strict=True), start=1
            ):
                where = f"{self.store.name}, episode {number}/{len(self.tasks)}"
                yield from self._score(task, indices, pixels, kept, where)

    def _wanted(self) -> Iterator[Sequence[int]]:
        """The images whose pixels each task needs."""
        for task, (fresh, _) in zip(self.tasks, self._caching(), strict=True):
            yield task.images if task.tuned else fresh

    def _caching(self) -> Iterator[tuple[list[int], set[int]]]:
        """For each task, its images that have no features yet, and those whose features stay.

        It follows from the tasks alone, so the decoding that runs ahead can rely on it.
        """
        uses = Counter(image for task in self.tasks if task.has_frozen for image in task.images)
        cached: set[int] = set()
        for task in self.tasks:
            images = task.images if task.has_frozen else ()
            fresh = [image for image in images if image not in cached]
            uses.subtract(images)
            cached.difference_update(image for image in images if not uses[image])
            cached.update([i for i in fresh if uses[i]][: max(0, self._capacity - len(cached))])
            yield fresh, cached.intersection(images)

    def _decode(self, indices: Sequence[int]) -> tuple[Sequence[int], Tensor]:
        return indices, pixels_of(self.store, indices, self.encoder.image_size, self.resize)

    def _encode(self, pixels: Tensor) -> Tensor:
        features = self._frozen.encode(pixels)
        self.meter.advance(len(pixels))
        return features

    def _score(
        self, task: Task, indices: Sequence[int], pixels: Tensor, kept: set[int], where: str
    ) -> Iterator[Score]:
        episode, frozen = task.episode, None
        truth = torch.tensor(episode.query_labels)
        for name, method in task.methods.items():
            start = time.perf_counter()
            self.meter.note = f"{where}, {name}"
            self.meter.advance(0)
            try:
                if method.adapter is None:
                    if frozen is None:
                        frozen = self._frozen_features(task, indices, pixels, kept)
                    fitted, queries = self._fit_frozen(method, task, frozen)
                else:
                    fitted, queries = self._tune(method, task, pixels)
                guesses, learned = self._guess(fitted, queries)
            except DivergenceError as error:
                raise DivergenceError(
                    f'{name} failed on episode {episode.index} of "{self.store.name}". {error}'
                ) from error
            yield Score(
                dataset=self.store.name,
                method=name,
                index=episode.index,
                shots=episode.shots,
                query=episode.query,
                correct=tuple(truth[guesses == truth].bincount(minlength=episode.way).tolist()),
                seconds=round(time.perf_counter() - start, 4),
                features=None if episode.index else _for_plotting(episode, learned),
            )

    def _guess(self, fitted: Fitted, queries: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
        """The queries' labels, and their features for the plot, without any taps after them."""
        width, guesses, learned = self.encoder.width * fitted.adaptation.class_tokens, [], []
        for batch in queries:
            guesses.append(fitted.logits(batch).argmax(dim=1).cpu())
            learned.append(batch[:, :width].to("cpu", copy=True))
        return torch.cat(guesses), torch.cat(learned)

    def _fit_frozen(
        self, method: Method, task: Task, features: Tensor
    ) -> tuple[Fitted, Iterable[Tensor]]:
        """What the method learns, and batches of the queries' features as it reads them."""
        episode, labels = task.episode, torch.tensor(task.labels)
        names = torch.stack([self.names[own] for own in episode.classes]) if self.names else None
        fitted = self._frozen.fit(method, features[: len(labels)], labels, task.seed, names)
        batches = self._whole.features() if episode.is_all_way else [features[len(labels) :]]
        return fitted, (self._frozen.read_by(fitted, batch) for batch in batches)

    def _tune(self, method: Method, task: Task, pixels: Tensor) -> tuple[Fitted, Iterable[Tensor]]:
        """Likewise, for a method with an adapter."""
        labels = torch.tensor(task.labels)
        support = len(labels)
        fitted = fine_tune(
            self.encoder,
            method,
            pixels[:support],
            labels,
            seed=task.seed,
            max_memory=self.max_memory,
            on_step=lambda: self.meter.advance(task.passes_a_step(method)),
        )
        batches = self._whole.pixels() if task.episode.is_all_way else [pixels[support:]]
        self.meter.advance(task.other_passes(method))
        return fitted, (fitted.features(self.encoder, batch, self.max_memory) for batch in batches)

    def _frozen_features(
        self, task: Task, indices: Sequence[int], pixels: Tensor, kept: set[int]
    ) -> Tensor:
        """The task's unadapted features. Those of the `kept` images stay for later episodes."""
        rows = [row for row, index in enumerate(indices) if index not in self._features]
        if rows:
            fresh = self._frozen.encode(pixels[rows]).numpy()
            self._features |= {indices[row]: f.copy() for row, f in zip(rows, fresh, strict=True)}
            first_seen = {indices[row] for row in rows} - self._counted
            self._counted |= first_seen
            self.meter.advance(len(first_seen))
        features = np.stack([self._features[index] for index in task.images])
        for index in set(task.images) - kept:
            del self._features[index]
        return torch.from_numpy(features)


def _for_plotting(episode: Episode, queries: Tensor) -> dict[str, Any]:
    """The features of the first queries of the first classes."""
    truth = torch.tensor(episode.query_labels)
    shown = truth.unique()[:NAMED_CLASSES].tolist()
    rows = [queries[truth == label][:_PLOTTED_QUERIES] for label in shown]
    labels = [number for number, own in enumerate(rows) for _ in own]
    components = principal_components(torch.cat(rows).numpy(), labels)
    return {"classes": [episode.classes[label] for label in shown], **components}
