"""Meta-Dataset's episode sampler (Triantafillou et al., 2020), and fixed ways and shots."""

import hashlib
import json
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fsl_wfrm.episodes.spec import SPLITS, split_name
from fsl_wfrm.episodes.store import Store
from fsl_wfrm.errors import InputError, require_integer

logger = logging.getLogger(__name__)

MIN_WAY = 5
MAX_WAY = 50
MAX_QUERY = 10
MAX_SUPPORT = 500
MAX_BUDGET_PER_CLASS = 100


@dataclass(frozen=True)
class Episode:
    """Indices into a store, class by class. A class's label is its position in `classes`."""

    index: int
    classes: tuple[str, ...]
    shots: tuple[int, ...]
    query: int
    """Query images per class."""
    support_images: tuple[int, ...]
    query_images: tuple[int, ...]

    @property
    def way(self) -> int:
        return len(self.classes)

    @property
    def support_labels(self) -> tuple[int, ...]:
        return tuple(label for label, shot in enumerate(self.shots) for _ in range(shot))

    @property
    def query_labels(self) -> tuple[int, ...]:
        return tuple(label for label in range(self.way) for _ in range(self.query))


class Sampler:
    """Draws episodes from one split of a store. Each is fixed by the seed, the data and its index.

    Whichever of `way`, `shot` and `query` is None follows Meta-Dataset's rule. An episode stays
    within one superclass, where the store has them, unless `flat` is set.
    """

    def __init__(
        self,
        store: Store,
        *,
        split: str = "test",
        way: int | None = None,
        shot: int | None = None,
        query: int | None = None,
        flat: bool = False,
        seed: int = 0,
    ) -> None:
        require_integer("--seed", seed, 0)
        for flag, value, minimum in (("--way", way, 2), ("--shot", shot, 1), ("--query", query, 1)):
            if value is not None:
                require_integer(flag, value, minimum)
        self._spec, self._split = store.spec, split_name(split)
        self._way, self._shot, self._query = way, shot, query
        self._pools = self._class_pools(flat)
        self._require_enough_images()
        # Class names identify the dataset, so neither a file's name nor its other splits matter.
        names = [self._spec.classes[index].name for index in self._spec.class_ids(self._split)]
        self._key = hashlib.sha256(json.dumps([int(seed), names]).encode())

    def episode(self, index: int) -> Episode:
        """Episode `index`, counting from 0."""
        # NumPy promises never to change RandomState's streams. It makes no such promise for
        # Generator, and published episodes must stay the same.
        random = np.random.RandomState(np.frombuffer(self._digest("episode", index), "<u4"))
        pool = self._pools[random.randint(len(self._pools))]
        way = self._way or random.randint(MIN_WAY, min(MAX_WAY, len(pool)) + 1)
        class_ids = [pool[position] for position in _subset(random, len(pool), way)]
        sizes = [self._spec.classes[class_id].size for class_id in class_ids]

        if self._shot is None:
            query = self._query or query_size(sizes)
            beta, alphas = random.uniform(), random.uniform(-math.log(2), math.log(2), way)
            shots = support_shots(sizes, query, beta, alphas.tolist())
        else:
            query = self._query or min(MAX_QUERY, min(sizes) - self._shot)
            shots = [self._shot] * way

        support_images, query_images = [], []
        for class_id, size, shot in zip(class_ids, sizes, shots, strict=True):
            drawn = [self._spec.starts[class_id] + i for i in _subset(random, size, shot + query)]
            support_images += drawn[:shot]
            query_images += drawn[shot:]
        return Episode(
            index=int(index),
            classes=tuple(self._spec.classes[class_id].name for class_id in class_ids),
            shots=tuple(map(int, shots)),
            query=int(query),
            support_images=tuple(support_images),
            query_images=tuple(query_images),
        )

    def learning_seed(self, index: int) -> int:
        """The seed for whatever a method initialises at random in episode `index`."""
        return int.from_bytes(self._digest("learning", index)[:7], "little")

    def _digest(self, purpose: str, index: int) -> bytes:
        require_integer("An episode's index", index, 0)
        digest = self._key.copy()
        digest.update(f"{purpose} {index}".encode())
        return digest.digest()

    def _class_pools(self, flat: bool) -> list[list[int]]:
        """An episode picks one of these uniformly, then its classes from within it."""
        spec, split, way = self._spec, self._split, self._way
        class_ids = spec.class_ids(split)
        if not class_ids:
            present = ", ".join(name for name in SPLITS if spec.class_ids(name))
            raise InputError(f'"{spec.name}" has no {split} split. Choose --split from: {present}.')
        if len(class_ids) < (way or MIN_WAY):
            need = f"--way {way} was requested. Lower --way"
            if way is None:
                need = f"Meta-Dataset's sampler needs {MIN_WAY}. Give a smaller --way"
            raise InputError(
                f'The {split} split of "{spec.name}" has {len(class_ids)} classes, but {need}.'
            )
        groups = {} if flat else spec.groups(split)
        if not groups:
            return [class_ids]

        small = [name for name, members in groups.items() if len(members) < (way or MIN_WAY)]
        if small and way is None:
            raise InputError(
                f'Superclass "{small[0]}" has {len(groups[small[0]])} classes, but Meta-Dataset\'s '
                f"sampler needs {MIN_WAY}. Give a smaller --way, or --flat."
            )
        if len(small) == len(groups):
            raise InputError(
                f'No superclass of "{spec.name}" has {way} classes; the largest has '
                f"{max(map(len, groups.values()))}. Lower --way, or mix them with --flat."
            )
        if small:
            logger.warning(
                '%d of the %d superclasses of "%s" have fewer than %d classes and are left out.',
                *(len(small), len(groups), spec.name, way),
            )
        return [members for name, members in groups.items() if name not in small]

    def _require_enough_images(self) -> None:
        """Fail now, rather than hours later when the class is first drawn."""
        shot, query = self._shot or 1, self._query or 1
        members = (self._spec.classes[index] for pool in self._pools for index in pool)
        smallest = min(members, key=lambda entry: entry.size)
        if smallest.size < shot + query:
            flags = [flag for flag, count in (("--shot", shot), ("--query", query)) if count > 1]
            remedy = f" or lower {' or '.join(flags)}" if flags else " or remove the class"
            raise InputError(
                f'Class "{smallest.name}" of "{self._spec.name}" has {smallest.size} images, but '
                f"{shot} shots and {query} queries need {shot + query}. Add images{remedy}."
            )


def query_size(sizes: Sequence[int]) -> int:
    return min(MAX_QUERY, min(sizes) // 2)


def support_shots(
    sizes: Sequence[int], query: int, beta: float, alphas: Sequence[float]
) -> list[int]:
    """Shots per class: a budget set by `beta`, shared out by class size times exp(alpha)."""
    remaining = [size - query for size in sizes]
    wanted = sum(int(beta * min(MAX_BUDGET_PER_CLASS, left)) + 1 for left in remaining)
    spare = max(0, min(MAX_SUPPORT, wanted) - len(sizes))
    weights = [size * math.exp(alpha) for size, alpha in zip(sizes, alphas, strict=True)]
    total = math.fsum(weights)
    return [
        min(int(weight / total * spare) + 1, left)
        for weight, left in zip(weights, remaining, strict=True)
    ]


def _subset(random: np.random.RandomState, size: int, count: int) -> list[int]:
    """The first `count` of a shuffle of range(size), without shuffling a class of 300,000."""
    moved: dict[int, int] = {}
    drawn = []
    for position, other in enumerate(random.randint(np.arange(count), size, dtype=np.int64)):
        drawn.append(moved.get(int(other), int(other)))
        moved[int(other)] = moved.get(position, position)
    return drawn
