"""A store as a torch Dataset, for learn2learn and any other loader."""

import os
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from PIL import Image
from torch.utils.data import Dataset

from fsl_wfrm.episodes.spec import split_name
from fsl_wfrm.episodes.store import Store
from fsl_wfrm.errors import InputError, require_integer
from fsl_wfrm.images.decoding import squash
from fsl_wfrm.settings import IMAGE_SIZE

__all__ = ["StoreDataset"]


class StoreDataset(Dataset[tuple[Any, int]]):
    """One split's images with their labels, which index `classes`.

    Args:
        path: A store.
        split: "train", "val" or "test".
        image_size: Each image becomes a uint8 tensor of [3, image_size, image_size].
        transform: Replaces that conversion, and is given the full-size PIL image.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        split: str = "test",
        *,
        image_size: int = IMAGE_SIZE,
        transform: Callable[[Image.Image], Any] | None = None,
    ) -> None:
        require_integer("image_size", image_size, 1)
        self._store, self._image_size, self._transform = Store(path), image_size, transform
        spec = self._store.spec
        class_ids = spec.class_ids(split_name(split))
        if not class_ids:
            raise InputError(
                f'"{spec.name}" has no {split} split. `fsl-wfrm info` lists its splits.'
            )
        self.classes = [spec.classes[index].name for index in class_ids]
        self._store_starts = [spec.starts[index] for index in class_ids]
        self._starts = list(accumulate((spec.classes[i].size for i in class_ids), initial=0))

    @property
    def labels_to_indices(self) -> dict[int, list[int]]:
        """For learn2learn's `MetaDataset`, which without it decodes every image to find labels."""
        starts = self._starts
        return {
            label: list(range(*starts[label : label + 2])) for label in range(len(self.classes))
        }

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> tuple[Any, int]:
        index = range(len(self))[index]
        label = bisect_right(self._starts, index) - 1
        image = self._store.image(self._store_starts[label] + index - self._starts[label])
        if self._transform is not None:
            return self._transform(image), label
        return torch.tensor(squash(image, self._image_size)).permute(2, 0, 1), label
