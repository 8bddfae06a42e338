"""What Python callers hold their images in: folders, torch's datasets and loaders, or arrays."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fsl_wfrm.errors import InputError
from fsl_wfrm.images.folders import File, find_images
from fsl_wfrm.images.labelled import read_support
from fsl_wfrm.images.pixels import as_images


def images_of(source: Any) -> Iterable[Any]:
    """The images alone, even if `source` has labels too."""
    if _is_torch(source, "Dataset", "DataLoader"):
        return (image for image, _ in _samples(source))
    if isinstance(source, str | os.PathLike) and Path(source).exists():
        return required_images(Path(source))
    return as_images(source)


def required_images(path: Path) -> Iterator[File]:
    if next(find_images(path), None) is None:
        raise InputError(f"There are no images in {path}. Check the path.")
    return find_images(path)


def read_labelled(path: Path, known: Iterable[object] = ()) -> tuple[list[File], list[Any]]:
    """The files and labels of any source that `fit` reads. Here one class is enough."""
    classes = read_support(path, one_class=True, known=set(map(str, known)))
    files = [file for own in classes.values() for file in own]
    return files, [name for name, own in classes.items() for _ in own]


def labelled_images(source: Any, labels: list[Any]) -> Iterator[Any]:
    """A dataset's or loader's images. Each one's label joins `labels` as it is read.

    There is only one pass, since a loader may shuffle.
    """
    if not _is_torch(source, "Dataset", "DataLoader"):
        raise InputError(
            "Give labels too, or a Dataset or DataLoader that has them, or the path of class "
            "folders, a zip or a list."
        )
    names = _class_names(source)
    for image, label in _samples(source):
        label = np.asarray(label.cpu() if hasattr(label, "cpu") else label)
        if label.size != 1 or (label := label.item()) is None:
            raise InputError("The dataset must give each image with one label. Or give labels too.")
        labels.append(names.get(label, label))
        yield image


def _samples(source: Any) -> Iterator[tuple[Any, Any]]:
    image: Any
    items = source
    if not _is_torch(source, "IterableDataset", "DataLoader"):
        items = (source[index] for index in range(len(source)))
    for item in items:
        if isinstance(item, Mapping):
            raise InputError("The dataset gives dictionaries. Have it give (image, label) pairs.")
        image, label, *_ = [*item, None] if isinstance(item, tuple | list) else [item, None]
        if _is_torch(source, "DataLoader") and source.batch_sampler is not None:
            _require_columns(image, label)
            yield from zip(image, [None] * len(image) if label is None else label, strict=True)
        else:
            yield image, label


def _require_columns(images: Any, labels: Any) -> None:
    """A batch that is a list of samples would pass for its first two, as images and labels."""
    has_rows = isinstance(images, list | tuple) or getattr(images, "ndim", 0) > 2
    if not has_rows or getattr(labels, "shape", ()) == getattr(images, "shape", None):
        raise InputError(
            "The loader must give a batch of images, or that and a batch of labels. Give its "
            "dataset in its place."
        )


def _class_names(source: Any) -> dict[int, Any]:
    """As torchvision's datasets have them, unless a transform gives the labels another meaning."""
    if _is_torch(source, "DataLoader", "Subset"):
        return _class_names(source.dataset)
    if _is_torch(source, "ConcatDataset"):
        first, *others = map(_class_names, source.datasets)
        if any(names != first for names in others):
            raise InputError("The joined datasets number their classes differently. Join lists.")
        return first
    if getattr(source, "target_transform", None):
        return {}
    # Other datasets keep a count under this name, or the labels themselves.
    names = getattr(source, "classes", None)
    if isinstance(names, list | tuple | np.ndarray) and all(isinstance(n, str) for n in names):
        return dict(enumerate(names))
    return {}


def _is_torch(source: object, *kinds: str) -> bool:
    """Whoever holds one of torch's objects has imported torch, so this module need not."""
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(source, tuple(getattr(data, kind) for kind in kinds))
