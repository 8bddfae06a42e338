"""What Python callers hold their images in: folders, datasets, loaders, or arrays."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fsl_wfrm.errors import InputError, quoted
from fsl_wfrm.images.folders import File, find_images
from fsl_wfrm.images.pixels import as_images, snapshot

logger = logging.getLogger(__name__)

_IMAGE_KEYS = ("image", "img", "images", "pixel_values")
_LABEL_KEYS = ("label", "labels", "target", "class", "fine_label")


def images_of(source: Any) -> Iterable[Any]:
    """The images alone, in an order that labels or predictions can be matched to."""
    if _is_torch(source, "DataLoader") and _shuffles(source):
        raise InputError(
            "The loader shuffles, so its images cannot be matched to labels or predictions. Give "
            "its dataset, or set shuffle=False. To use its own labels, give none beside it."
        )
    if _is_dataset(source):
        return (image for image, _ in _samples(source))
    if isinstance(source, str | os.PathLike) and Path(source).exists():
        return required_images(Path(source))
    return as_images(source)


def required_images(path: Path) -> Iterator[File]:
    if next(find_images(path), None) is None:
        raise InputError(f"There are no images in {path}. Check the path.")
    return find_images(path)


def labelled_images(source: Any, labels: list[Any]) -> Iterator[Any]:
    """A dataset's or loader's images. Each one's label joins `labels` as it is read.

    There is only one pass, since a loader may shuffle.
    """
    if not _is_dataset(source):
        raise InputError(
            "Give labels too, or a Dataset or DataLoader that has them, or the path of class "
            "folders, a zip or a list."
        )
    names, unlabelled = _class_names(source), 0
    for image, label in _samples(source):
        label = np.asarray(label.cpu() if hasattr(label, "cpu") else label)
        label = label.item() if label.size == 1 else None
        if label is None:
            raise InputError("The dataset must give each image with one label. Or give labels too.")
        if names and label == -1 and label not in names:  # As Hugging Face marks them.
            unlabelled += 1
            continue
        labels.append(names.get(label, label))
        yield image
    if unlabelled:
        logger.warning("Leaving out %d unlabelled image(s), marked -1.", unlabelled)


def _is_dataset(source: Any) -> bool:
    """torch's, Hugging Face's, or dictionaries such as theirs give."""
    first = source[0] if isinstance(source, Sequence) and source else source
    is_hugging_face = hasattr(source, "column_names") and hasattr(source, "features")
    return (
        is_hugging_face or isinstance(first, Mapping) or _is_torch(source, "Dataset", "DataLoader")
    )


def _samples(source: Any) -> Iterator[tuple[Any, Any]]:
    items, is_batched = source, _is_torch(source, "DataLoader") and source.batch_sampler is not None
    if isinstance(source, Mapping):  # One row of a Hugging Face dataset, or a slice of it.
        items, is_batched = [source], isinstance(_pair(source)[0], list)
    elif _is_torch(source, "Dataset") and not _is_torch(source, "IterableDataset"):
        items = (source[index] for index in range(len(source)))
    for image, label in map(_pair, items):
        if is_batched:
            _require_columns(image, label)
            labels = [None] * len(image) if label is None else label
            yield from zip(map(snapshot, image), labels, strict=True)
        else:
            yield snapshot(image), label


def _pair(item: Any) -> tuple[Any, Any]:
    """An image and its label, or None for that."""
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    if not isinstance(item, Mapping) or item.keys() == {"bytes", "path"}:
        return item, None
    if not item.keys() & _IMAGE_KEYS:
        raise InputError(
            f'The dictionaries have {quoted(item)}, but no "image". Rename the column of images, '
            "or if these are splits, give one of them."
        )
    image = next(item[key] for key in _IMAGE_KEYS if key in item)
    return image, next((item[key] for key in _LABEL_KEYS if key in item), None)


def _require_columns(images: Any, labels: Any) -> None:
    """A batch that is a list of samples would pass for its first two, as images and labels."""
    has_rows = isinstance(images, list | tuple) or getattr(images, "ndim", 0) > 2
    if not has_rows or getattr(labels, "shape", ()) == getattr(images, "shape", None):
        raise InputError(
            "The loader must give a batch of images, or that and a batch of labels. Give its "
            "dataset in its place."
        )


def _shuffles(loader: Any) -> bool:
    order = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    sampler = getattr(order, "sampler", order)
    kinds = "RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler"
    if _is_torch(sampler, *kinds) or getattr(sampler, "shuffle", False) is True:
        return True
    if loader.num_workers and not getattr(loader, "in_order", True):
        return True
    if _is_torch(loader.dataset, "IterableDataset") or isinstance(sampler, Iterator):
        return False  # There is no second look at these.
    first, second = (repr(list(order)) for _ in range(2))
    return first != second


def _class_names(source: Any) -> dict[int, Any]:
    """As the dataset has them, unless a transform gives the labels another meaning."""
    if _is_torch(source, "DataLoader", "Subset"):
        return _class_names(source.dataset)
    if _is_torch(source, "ConcatDataset"):
        first, *others = map(_class_names, source.datasets)
        if any(names != first for names in others):
            raise InputError("The joined datasets number their classes differently. Join lists.")
        return first
    if getattr(source, "target_transform", None):
        return {}
    numbers, features = getattr(source, "class_to_idx", None), getattr(source, "features", None)
    if isinstance(numbers, Mapping):
        inverse = {number: name for name, number in numbers.items()}
        return inverse if len(inverse) == len(numbers) else {}  # Merged classes have no one name.
    # Other datasets keep a count under this name, or the labels themselves.
    names = getattr(source, "classes", None)
    if isinstance(features, Mapping):
        label = next((features[key] for key in _LABEL_KEYS if key in features), None)
        names = getattr(label, "names", names)
    if isinstance(names, list | tuple | np.ndarray) and all(isinstance(n, str) for n in names):
        return dict(enumerate(names))
    return {}


def _is_torch(source: object, *kinds: str) -> bool:
    """Whoever holds one of torch's objects has imported torch, so this module need not."""
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(source, tuple(getattr(data, kind) for kind in kinds))
