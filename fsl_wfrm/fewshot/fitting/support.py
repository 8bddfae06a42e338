"""A user's support set, decoded and ready to fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fsl_wfrm.errors import InputError, explaining_memory
from fsl_wfrm.images.decoding import UnreadableImage
from fsl_wfrm.images.labelled import (
    Label,
    refuse_empty_classes,
    report_unreadable,
    require_two_classes,
)
from fsl_wfrm.images.likeness import group_images, image_digest, join, thumbnail
from fsl_wfrm.images.options import AS_SAVED, Decoding
from fsl_wfrm.images.pixels import Pixels, read_pixels, with_one_scale
from fsl_wfrm.runtime.memory import spare_bytes
from fsl_wfrm.runtime.progress import Meter, OnProgress, ignore_progress


@dataclass(frozen=True)
class SupportSet:
    """Images in an order that depends on their content alone, so that a fit does too."""

    classes: tuple[Label, ...]
    names: tuple[str, ...]
    pixels: Tensor
    """uint8 [B, size, size, 3]"""
    labels: Tensor
    """[B] indices into `classes`."""
    identities: Tensor
    """[B] numbers, equal for images whose pixels are."""
    groups: Tensor
    """[B] numbers from 0, equal for images of one object, whether that was found or given."""
    given_groups: tuple[str | None, ...]
    positions: tuple[int, ...]
    """Of each image, among those that were given."""
    decoding: Decoding = AS_SAVED
    """How files became these pixels, which a model must repeat."""

    @classmethod
    def of(
        cls,
        images: Sequence[Any],
        labels: Sequence[Label],
        size: int,
        *,
        groups: Sequence[str | None] | None = None,
        is_grouped: bool = True,
        decoding: Decoding = AS_SAVED,
        skip_unreadable: bool = False,
        max_memory: int | None = None,
        progress: OnProgress = ignore_progress,
    ) -> Self:
        """Unless `is_grouped`, only exact copies are held out together."""
        if len(images) != len(labels):
            raise InputError(f"There are {len(images)} images but {len(labels)} labels.")
        classes = sorted(set(labels))
        require_two_classes("The support set", classes)
        index_of = {label: index for index, label in enumerate(classes)}

        stack = _allocate(len(images), size, max_memory)
        decoding = with_one_scale(decoding, images)
        rows: list[tuple[int, str, str, int, int]] = []
        errors, meter = [], Meter("reading", len(images), progress)
        for position, (name, pixels) in enumerate(read_pixels(images, size, decoding)):
            if isinstance(pixels, UnreadableImage):
                errors.append(pixels)
            else:
                stack[len(rows)] = pixels
                digest = image_digest(pixels)
                rows.append((index_of[labels[position]], digest, name, position, len(rows)))
            meter.note = f"{position + 1}/{len(images)} images"
            meter.advance(1)
        report_unreadable(errors, skip=skip_unreadable)
        present = {row[0] for row in rows}
        refuse_empty_classes([label for label in classes if index_of[label] not in present])

        indices, digests, names, positions, order = zip(*sorted(rows), strict=True)
        _reorder(stack, list(order))
        stack = stack[: len(rows)]
        given = tuple(None if groups is None else groups[position] for position in positions)
        if is_grouped:
            members = group_images(digests, list(map(thumbnail, stack)), indices, given)
        else:
            members = join(len(rows), digests)
        return cls(
            classes=tuple(classes),
            names=names,
            pixels=torch.from_numpy(stack),
            labels=torch.tensor(indices),
            identities=torch.from_numpy(np.unique(digests, return_inverse=True)[1]),
            groups=torch.from_numpy(members),
            given_groups=given,
            positions=positions,
            decoding=decoding,
        )

    def counts(self) -> list[int]:
        return self.labels.bincount().tolist()

    def describe_groups(self) -> str:
        """How many there are, and what an estimate that holds them out assumes."""
        images, groups = len(self.labels), int(self.groups.max()) + 1
        found = f"The {images} images form {groups} group(s), of near-copies or as you gave them"
        if groups == images:
            found = f"Each of the {images} images is a group of its own"
        return (
            f"{found}. The held-out accuracy assumes that each group is a different object, and "
            "that new images will be like these."
        )

    def digests(self) -> list[str]:
        return [image_digest(pixels) for pixels in self.pixels.numpy()]


def _allocate(count: int, size: int, max_memory: int | None) -> Pixels:
    """Linux would grant too much, and kill the process as the pages were filled."""
    needed = count * size * size * 3
    task = f"holding {count} images of {size} pixels a side, which take {needed / 1e9:.1f} GB"
    remedy = "Use fewer images or a smaller --image-size"
    with explaining_memory(task, remedy + (", or raise --max-memory" if max_memory else "")):
        if needed > spare_bytes(torch.device("cpu"), max_memory):
            raise MemoryError
        return np.empty((count, size, size, 3), np.uint8)


def _reorder(stack: Pixels, order: list[int]) -> None:
    """`stack[:] = stack[order]` without a second copy, by following each cycle of `order`."""
    for start in range(len(order)):
        first, position = stack[start].copy(), start
        while (source := order[position]) != position:
            stack[position] = first if source == start else stack[source]
            order[position], position = position, source
