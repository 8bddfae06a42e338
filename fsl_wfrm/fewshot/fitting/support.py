"""A user's support set, decoded and ready to fit."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fsl_wfrm.errors import InputError, explaining_memory
from fsl_wfrm.images.decoding import UnreadableImage
from fsl_wfrm.images.labelled import (
    Label,
    read_support,
    refuse_empty_classes,
    report_unreadable,
    require_two_classes,
)
from fsl_wfrm.images.options import AS_SAVED, Decoding
from fsl_wfrm.images.pixels import Pixels, read_pixels
from fsl_wfrm.runtime.memory import spare_bytes
from fsl_wfrm.runtime.progress import OnProgress, Progress, ignore_progress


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
    decoding: Decoding = AS_SAVED
    """How files became these pixels, which a model must repeat."""

    @classmethod
    def read(
        cls,
        path: Path,
        size: int,
        *,
        decoding: Decoding = AS_SAVED,
        skip_unreadable: bool = False,
        progress: OnProgress = ignore_progress,
    ) -> Self:
        """From class folders, a zip of them, or a list."""
        classes = read_support(path)
        files = [file for members in classes.values() for file in members]
        labels = [name for name, members in classes.items() for _ in members]
        return cls.of(
            files,
            labels,
            size,
            decoding=decoding,
            skip_unreadable=skip_unreadable,
            progress=progress,
        )

    @classmethod
    def of(
        cls,
        images: Sequence[Any],
        labels: Sequence[Label],
        size: int,
        *,
        decoding: Decoding = AS_SAVED,
        skip_unreadable: bool = False,
        progress: OnProgress = ignore_progress,
    ) -> Self:
        if len(images) != len(labels):
            raise InputError(f"There are {len(images)} images but {len(labels)} labels.")
        classes = sorted(set(labels))
        require_two_classes("The support set", classes)
        index_of = {label: index for index, label in enumerate(classes)}

        stack = _allocate(len(images), size)
        rows: list[tuple[int, str, str, int]] = []
        errors = []
        for done, (label, (name, pixels)) in enumerate(
            zip(labels, read_pixels(images, size, decoding), strict=True), start=1
        ):
            if isinstance(pixels, UnreadableImage):
                errors.append(pixels)
            else:
                stack[len(rows)] = pixels
                digest = hashlib.sha256(pixels.data).hexdigest()
                rows.append((index_of[label], digest, name, len(rows)))
            progress(Progress("reading", done, len(images), f"{done}/{len(images)} images"))
        report_unreadable(errors, skip=skip_unreadable)
        present = {row[0] for row in rows}
        refuse_empty_classes([label for label in classes if index_of[label] not in present])

        indices, digests, names, order = zip(*sorted(rows), strict=True)
        _reorder(stack, list(order))
        return cls(
            classes=tuple(classes),
            names=names,
            pixels=torch.from_numpy(stack[: len(rows)]),
            labels=torch.tensor(indices),
            identities=torch.from_numpy(np.unique(digests, return_inverse=True)[1]),
            decoding=decoding,
        )

    def counts(self) -> list[int]:
        return self.labels.bincount().tolist()


def _allocate(count: int, size: int) -> Pixels:
    """Linux would grant too much, and kill the process as the pages were filled."""
    needed = count * size * size * 3
    task = f"holding {count} images of {size} pixels a side, which take {needed / 1e9:.1f} GB"
    with explaining_memory(task, "Use fewer images or a smaller --image-size"):
        if needed > spare_bytes(torch.device("cpu"), None):
            raise MemoryError
        return np.empty((count, size, size, 3), np.uint8)


def _reorder(stack: Pixels, order: list[int]) -> None:
    """`stack[:] = stack[order]` without a second copy, by following each cycle of `order`."""
    for start in range(len(order)):
        first, position = stack[start].copy(), start
        while (source := order[position]) != position:
            stack[position] = first if source == start else stack[source]
            order[position], position = position, source
