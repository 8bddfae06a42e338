"""What a step trains on. A batch depends on the seed and the step alone, so nothing is replayed."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fsl_wfrm.dg.domains.domain import Rows, generator
from fsl_wfrm.dg.domains.loading import Loaded
from fsl_wfrm.images.augment import Augmentation
from fsl_wfrm.images.decoding import decode
from fsl_wfrm.runtime.devices import upload
from fsl_wfrm.runtime.parallel import core_count, map_ahead


@dataclass(frozen=True)
class Split:
    """A domain, divided for one seed. Only a target is scored on `test`."""

    data: Loaded
    train: Rows
    val: Rows
    test: Rows
    shared: tuple[str, ...] = ()
    """The classes of all the sources together, unless each domain has its own."""

    @property
    def name(self) -> str:
        return self.data.domain.name

    @property
    def classes(self) -> tuple[str, ...]:
        return self.shared or self.data.domain.classes

    def labels(self, rows: Rows) -> Tensor:
        """Places in `classes`. A target's class that is not there gets −1, so is never right."""
        return torch.from_numpy(self._places[self.data.domain.labels[rows]])

    @cached_property
    def _places(self) -> Rows:
        places = {name: place for place, name in enumerate(self.classes)}
        return np.array([places.get(name, -1) for name in self.data.domain.classes], np.int64)

    def images(self, rows: Rows, augmentation: Augmentation | None, *key: int | str) -> Tensor:
        """uint8 [B, size, size, 3], or frozen features. `key` seeds the augmentation."""
        if self.data.features is not None:
            return self.data.features[torch.from_numpy(rows)]
        pixels = np.asarray(self.data.pixels[rows])
        if augmentation is not None:
            rng = generator(*key, "augmentation", self.name)
            for position, row in enumerate(rows):
                if augmentation.least_area < 1:
                    file = self.data.domain.files[row]
                    image = decode(file.read(), file.name, self.data.decoding)
                else:
                    image = Image.fromarray(pixels[position])
                pixels[position] = augmentation(image, pixels.shape[1], rng)
        return torch.from_numpy(pixels)


@dataclass(frozen=True)
class Batch:
    """The images of several sources, one source after another."""

    images: Tensor
    """[B, 3, size, size], between 0 and 1."""
    host_labels: Tensor
    """On the CPU, where code can look at them without waiting for a GPU."""
    sources: tuple[int, ...]
    sizes: tuple[int, ...]

    @cached_property
    def labels(self) -> Tensor:
        """On the images' device."""
        return upload(self.host_labels, self.images.device)

    def only(self, sources: Sequence[int], share: float = 1.0) -> "Batch":
        """The first `share` of each of these sources' images, but two at least."""
        sizes = (self.sizes[self.sources.index(source)] for source in sources)
        return self.first(sources, [min(size, max(2, round(share * size))) for size in sizes])

    def first(self, sources: Sequence[int], counts: Sequence[int]) -> "Batch":
        """So many images of each of these sources."""
        images, labels = self.images.split(self.sizes), self.host_labels.split(self.sizes)
        kept = list(zip(map(self.sources.index, sources), counts, strict=True))
        return Batch(
            torch.cat([images[i][:count] for i, count in kept]),
            torch.cat([labels[i][:count] for i, count in kept]),
            tuple(sources),
            tuple(counts),
        )

    def showing(self, images: Tensor) -> "Batch":
        return replace(self, images=images)

    def labelled_by_source(self) -> "Batch":
        pairs = zip(self.sources, self.sizes, strict=True)
        labels = [self.host_labels.new_full((size,), source) for source, size in pairs]
        return replace(self, host_labels=torch.cat(labels))


class Batches:
    """Each source goes through its training images in a fresh order, again and again."""

    def __init__(
        self,
        sources: Sequence[Split],
        sizes: tuple[int, ...],
        augmentation: Augmentation | None,
        seed: int,
    ) -> None:
        self.sources, self.sizes, self.augmentation, self.seed = sources, sizes, augmentation, seed
        self._order = lru_cache(4 * len(sources))(self._shuffle)

    def rows(self, source: int, step: int) -> Rows:
        size = self.sizes[source]
        positions = np.arange(step * size, (step + 1) * size)
        passes, places = np.divmod(positions, len(self.sources[source].train))
        return np.concatenate(
            [self._order(source, int(n))[places[passes == n]] for n in np.unique(passes)]
        )

    def draw(self, step: int) -> tuple[Tensor, Tensor]:
        """uint8 images and their labels."""
        rows = [(split, self.rows(source, step)) for source, split in enumerate(self.sources)]
        images = [split.images(own, self.augmentation, self.seed, step) for split, own in rows]
        return torch.cat(images), torch.cat([split.labels(own) for split, own in rows])

    def ahead(self, steps: Iterable[int]) -> Generator[tuple[Tensor, Tensor], None, None]:
        if self.sources[0].data.features is not None:  # Quicker to draw than to hand over.
            return (self.draw(step) for step in steps)
        return map_ahead(self.draw, steps, ahead=min(16, core_count() + 1))

    def _shuffle(self, source: int, number: int) -> Rows:
        split = self.sources[source]
        return generator(self.seed, "order", split.name, number).permutation(split.train)
