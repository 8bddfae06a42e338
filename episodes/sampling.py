"""Meta-Dataset's episode sampler (Triantafillou et al., 2020), fixed sizes, and all-way."""

import hashlib
import json
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fsl_wfrm.episodes.imagesampling import Buffer, Disjoint, Uniform, subset
from fsl_wfrm.episodes.spec import POOLED, DatasetSpec, split_name
from fsl_wfrm.episodes.store import Store
from fsl_wfrm.errors import InputError, require_choice, require_integer
from fsl_wfrm.images.classfolders import SPLITS

logger = logging.getLogger(__name__)

ALL_WAY = "all-way"
PROTOCOLS = {
    "standard": (None, None),
    "varying-way-5-shot": (None, 5),
    "5-way-1-shot": (5, 1),
    ALL_WAY: (None, None),
}
"""The way and the shot that each fixes."""
IMAGE_SAMPLINGS = {"uniform": Uniform, "buffer": Buffer}

EPISODES = 600
ALL_WAY_EPISODES = 3

MAX_LEAVES = 392

MIN_WAY = 5
MAX_WAY = 50
MAX_QUERY = 10
MAX_SUPPORT = 500
MAX_BUDGET_PER_CLASS = 100


def default_image_sampling(paper: bool, disjoint: bool) -> str:
    return "buffer" if paper and not disjoint else "uniform"


@dataclass(frozen=True)
class Episode:
    """Indices into a store, class by class. A class's label is its position in `classes`."""

    index: int
    classes: tuple[str, ...]
    shots: tuple[int, ...]
    query: int | tuple[int, ...]
    """Query images per class. Under the all-way protocol, each class has its own number."""
    support_images: tuple[int, ...]
    query_images: tuple[int, ...]

    @property
    def way(self) -> int:
        return len(self.classes)

    @property
    def is_all_way(self) -> bool:
        return isinstance(self.query, tuple)

    @property
    def support_labels(self) -> tuple[int, ...]:
        return tuple(label for label, shot in enumerate(self.shots) for _ in range(shot))

    @property
    def query_labels(self) -> tuple[int, ...]:
        counts = self.query if isinstance(self.query, tuple) else (self.query,) * self.way
        return tuple(label for label, count in enumerate(counts) for _ in range(count))


class Sampler:
    """Draws episodes from one split of a store. Each is fixed by the seed, the data and its index.

    Under the all-way protocol, an episode draws `shot` training images of every class, and its
    queries are all the images of `split`.

    Args:
        store: An open store.
        split: "train", "val" or "test".
        protocol: "standard", "varying-way-5-shot", "5-way-1-shot" or "all-way".
        way: The classes in an episode. This and the next two default to Meta-Dataset's rule.
        shot: The support images of each class.
        query: The query images of each class.
        flat: Ignore the hierarchy of classes, such as alphabets.
        image_sampling: "uniform", or the official reader's "buffer".
        disjoint: Draw episodes that share no image, while images last.
        seed: Fixes everything that is drawn at random.
    """

    def __init__(
        self,
        store: Store,
        *,
        split: str = "test",
        protocol: str = "standard",
        way: int | None = None,
        shot: int | None = None,
        query: int | None = None,
        flat: bool = False,
        image_sampling: str = "uniform",
        disjoint: bool = False,
        seed: int = 0,
    ) -> None:
        require_integer("--seed", seed, 0, math.inf)
        require_choice("protocol", protocol, PROTOCOLS)
        require_choice("image sampling", image_sampling, IMAGE_SAMPLINGS)
        for flag, value, minimum in (("--way", way, 2), ("--shot", shot, 1), ("--query", query, 1)):
            if value is not None:
                require_integer(flag, value, minimum)
        if protocol == ALL_WAY:
            if way or query or disjoint or image_sampling != "uniform" or not shot:
                raise InputError(
                    "--protocol all-way draws --shot training images of every class, and scores "
                    "the whole split. Give --shot, and leave out --way, --query, --disjoint, "
                    "--image-sampling and --paper."
                )
        elif protocol != "standard":
            if way or shot:
                raise InputError(
                    f"--protocol {protocol} sets the way and the shot. Leave them out."
                )
            way, shot = PROTOCOLS[protocol]
        if disjoint and image_sampling != "uniform":
            raise InputError(
                "--disjoint chooses images in its own way. Leave out --image-sampling."
            )

        self._spec, split = store.spec, split_name(split)
        self._way, self._shot, self._query = way, shot, query
        # The 1-shot protocol keeps the standard rule for queries, though more would fit.
        self._queries_take_half = shot is None or protocol == "5-way-1-shot"
        self._takes_whole_pools = way is None and not flat and bool(self._spec.graph.get(split))
        self._sizes = [entry.size for entry in self._spec.classes]
        self._whole: Episode | None = None
        if protocol == ALL_WAY:
            self._whole = _whole_split(self._spec, split, shot or 0)
            split = "test"  # All its classes are there, so val and test get the same draws.
        else:
            self._pools = class_pools(self._spec, split, way, flat)
            self._require_enough_images()
            if self._spec.image_splits:
                logger.warning(POOLED, self._spec.name)
        self._images = (Disjoint if disjoint else IMAGE_SAMPLINGS[image_sampling])(self._sizes)
        self._drawn = 0
        # Class names identify the dataset, so neither a file's name nor its other splits matter.
        self.classes = [self._spec.classes[index].name for index in self._spec.class_ids(split)]
        self._key = hashlib.sha256(json.dumps([int(seed), self.classes]).encode())

    def episode(self, index: int) -> Episode:
        """Episode `index`, counting from 0."""
        require_integer("An episode's index", index, 0, math.inf)
        episode = self._draw(index) if type(self._images) is Uniform else self._replay(index)
        if episode is None:
            raise InputError(f'"{self._spec.name}" has only {self._drawn} disjoint episodes.')
        return episode

    def count(self, wanted: int | None = None) -> int:
        """How many of the first `wanted` episodes exist: all, unless disjoint ones run out."""
        if wanted is None:
            wanted = ALL_WAY_EPISODES if self._whole else EPISODES
        require_integer("--episodes", wanted, 1, maximum=100_000)  # `evaluate` holds them all.
        if not isinstance(self._images, Disjoint) or self._replay(wanted - 1):
            return wanted
        if self._drawn < 2:
            raise InputError(
                f'"{self._spec.name}" runs out of images after {self._drawn} disjoint episode(s). '
                "Make them smaller with --way, --shot and --query."
            )
        logger.warning(
            '"%s" has images for only %d disjoint episodes.', self._spec.name, self._drawn
        )
        return self._drawn

    def _replay(self, index: int) -> Episode | None:
        """Where images depend on earlier episodes, draw those first. It takes only indices."""
        if index < self._drawn:
            self._images, self._drawn = type(self._images)(self._sizes), 0
        while episode := self._draw(self._drawn):
            self._drawn += 1
            if episode.index == index:
                break
        return episode

    def _draw(self, index: int) -> Episode | None:
        # NumPy promises never to change RandomState's streams. It makes no such promise for
        # Generator, and published episodes must stay the same.
        random = np.random.RandomState(np.frombuffer(self._digest("episode", index), "<u4"))
        if self._whole:
            return replace(self._whole, index=int(index), support_images=self._training(random))
        class_ids = self._choose_classes(random)
        if not class_ids:
            return None
        query = self._query_size([self._sizes[class_id] for class_id in class_ids])
        shots = [self._shot or 0] * len(class_ids)
        if self._shot is None:
            beta, alphas = random.uniform(), random.uniform(-math.log(2), math.log(2), len(shots))
            available = list(map(self._images.available, class_ids))
            shots = support_shots(available, query, beta, alphas.tolist())

        support_images, query_images = [], []
        for class_id, shot in zip(class_ids, shots, strict=True):
            start = self._spec.starts[class_id]
            drawn = [start + i for i in self._images.draw(random, class_id, shot + query)]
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

    def _training(self, random: np.random.RandomState) -> tuple[int, ...]:
        pools = [self._spec.images_from(index, "train") for index in range(len(self._sizes))]
        return tuple(pool[i] for pool in pools for i in subset(random, len(pool), self._shot or 0))

    def _choose_classes(self, random: np.random.RandomState) -> list[int]:
        pools = self._pools
        if isinstance(self._images, Disjoint):
            pools = [list(filter(self._has_images_left, pool)) for pool in pools]
            pools = [pool for pool in pools if len(pool) >= (self._way or MIN_WAY)]
            if not pools:
                return []
        pool = pools[random.randint(len(pools))]
        if not self._takes_whole_pools:
            way = self._way or random.randint(MIN_WAY, min(MAX_WAY, len(pool)) + 1)
        elif len(pool) > MAX_WAY:
            way = MAX_WAY
        else:
            return pool
        return [pool[position] for position in subset(random, len(pool), way)]

    def _query_size(self, sizes: list[int]) -> int:
        if self._queries_take_half:
            return self._query or query_size(sizes)
        return self._query or min(MAX_QUERY, min(sizes) - (self._shot or 0))

    def _has_images_left(self, class_id: int) -> bool:
        needed = (self._shot or 1) + self._query_size([self._sizes[class_id]])
        return self._images.available(class_id) >= needed

    def learning_seed(self, index: int) -> int:
        """The seed for whatever a method initialises at random in episode `index`."""
        return int.from_bytes(self._digest("learning", index)[:7], "little")

    def _digest(self, purpose: str, index: int) -> bytes:
        digest = self._key.copy()
        digest.update(f"{purpose} {index}".encode())
        return digest.digest()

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


def _whole_split(spec: DatasetSpec, split: str, shot: int) -> Episode:
    """An all-way episode that has no support images yet."""
    if not spec.image_splits:
        raise InputError(
            f'--protocol all-way needs splits that share their classes, and "{spec.name}" has '
            "none. Give a folder with train/ and test/, or a split_zhou_*.json. If this is a store "
            "of such folders, or they were taken for a benchmark, convert them with --dataset "
            "folders."
        )
    queries = [spec.images_from(index, split) for index in range(len(spec.classes))]
    if split == "train" or not any(queries):
        problem = "gives the support images" if split == "train" else "has no images"
        raise InputError(f'The {split} split of "{spec.name}" {problem}. Choose another --split.')
    for name, counts in spec.image_splits.items():
        if counts["train"] < shot:
            raise InputError(
                f'Class "{name}" of "{spec.name}" has {counts["train"]} training images, but '
                f"{shot} shots were requested. Add images or lower --shot."
            )
    return Episode(
        index=0,
        classes=tuple(entry.name for entry in spec.classes),
        shots=(int(shot),) * len(queries),
        query=tuple(map(len, queries)),
        support_images=(),
        query_images=tuple(image for own in queries for image in own),
    )


def class_pools(spec: DatasetSpec, split: str, way: int | None, flat: bool) -> list[list[int]]:
    """The whole split, its superclasses, or the eligible nodes of its graph."""
    class_ids, needed = spec.class_ids(split), way or MIN_WAY
    if not class_ids:
        present = ", ".join(name for name in SPLITS if spec.class_ids(name))
        raise InputError(f'"{spec.name}" has no {split} split. Choose --split from: {present}.')
    if len(class_ids) < needed:
        need = f"--way {way} was requested. Lower --way"
        if way is None:
            need = f"Meta-Dataset's sampler needs {MIN_WAY}. Give a smaller --way"
        raise InputError(
            f'The {split} split of "{spec.name}" has {len(class_ids)} classes, but {need}.'
        )
    if not flat and (nodes := spec.nodes(split)):
        fewest = max(MIN_WAY, needed)
        if eligible := [leaves for leaves in nodes.values() if fewest <= len(leaves) <= MAX_LEAVES]:
            return eligible
        raise InputError(
            f'No node in the hierarchy of "{spec.name}" has from {fewest} to {MAX_LEAVES} classes. '
            "Ignore the hierarchy with --flat."
        )
    groups = {} if flat else spec.groups(split)
    return _large_groups(spec.name, groups, way) if groups else [class_ids]


def _large_groups(dataset: str, groups: dict[str, list[int]], way: int | None) -> list[list[int]]:
    small = [name for name, members in groups.items() if len(members) < (way or MIN_WAY)]
    if small and way is None:
        raise InputError(
            f'Superclass "{small[0]}" has {len(groups[small[0]])} classes, but Meta-Dataset\'s '
            f"sampler needs {MIN_WAY}. Give a smaller --way, or --flat."
        )
    if len(small) == len(groups):
        raise InputError(
            f'No superclass of "{dataset}" has {way} classes; the largest has '
            f"{max(map(len, groups.values()))}. Lower --way, or mix them with --flat."
        )
    if small:
        logger.warning(
            '%d of the %d superclasses of "%s" have fewer than %d classes and are left out.',
            len(small),
            len(groups),
            dataset,
            way,
        )
    return [members for name, members in groups.items() if name not in small]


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
