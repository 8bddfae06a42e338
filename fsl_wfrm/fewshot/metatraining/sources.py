"""The episodes that meta-training learns from and validates on, out of one store or several."""

import hashlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsl_wfrm.episodes import Episode, Sampler, Store
from fsl_wfrm.errors import InputError
from fsl_wfrm.fewshot.evaluation.episodes import pixels_of
from fsl_wfrm.images.augment import Augmentation

ValidationEpisodes = Sequence[tuple[Store, Sequence[Episode]]]


class Sources:
    """A step's store, episode and pixels depend on the seed and the step, and on no earlier one."""

    def __init__(self, stores: Sequence[Store], sampling: dict[str, Any]) -> None:
        # Sorted, so that the order they were given in changes nothing.
        self.stores = sorted(stores, key=lambda store: store.fingerprint)
        for first, second in pairwise(self.stores):
            if first.fingerprint == second.fingerprint:
                raise InputError(f"{first.path} and {second.path} hold the same data. Give one.")
        self._train = [_sampler(store, "train", sampling) for store in self.stores]
        self._val = [_sampler(store, "val", sampling) for store in self.stores]
        self._seed = sampling["seed"]

    @property
    def fingerprint(self) -> str:
        joined = "".join(store.fingerprint for store in self.stores)
        return joined if len(self.stores) == 1 else hashlib.sha256(joined.encode()).hexdigest()

    def validation_episodes(self, count: int) -> ValidationEpisodes:
        """The first `count` validation episodes of each store."""
        return [
            (store, [sampler.episode(index) for index in range(count)])
            for store, sampler in zip(self.stores, self._val, strict=True)
        ]

    def load(
        self, step: int, size: int, augmentation: Augmentation | None
    ) -> tuple[Episode, Tensor]:
        """A step's episode, from a store drawn uniformly, and its support then query pixels."""
        seeds = np.random.SeedSequence([self._seed, step])
        # A Generator's streams may change with NumPy, and a seed's episodes must not.
        source = int(seeds.generate_state(1)[0]) % len(self.stores)
        store, episode = self.stores[source], self._train[source].episode(step)
        images = episode.support_images + episode.query_images
        if augmentation is None:
            return episode, pixels_of(store, images, size)
        rng = np.random.default_rng(seeds.spawn(1)[0])
        views = [augmentation(store.image(index), size, rng) for index in images]
        return episode, torch.from_numpy(np.stack(views))


def _sampler(store: Store, split: str, sampling: dict[str, Any]) -> Sampler:
    if not store.spec.class_ids(split):
        raise InputError(
            f'{store.path} has no "{split}" split, and meta-training needs both train and val. '
            "Convert the whole dataset, or folders named train, val and test."
        )
    return Sampler(store, split=split, **sampling)
