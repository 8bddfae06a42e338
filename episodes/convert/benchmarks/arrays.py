"""Images in one array or pickle for each split."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from fsl_wfrm.episodes.convert.benchmarks.common import source_of, split_files
from fsl_wfrm.episodes.convert.benchmarks.standards import CIFAR_100, STANDARDS, numbered
from fsl_wfrm.episodes.convert.pickles import read_pickle, text
from fsl_wfrm.episodes.convert.source import Images, Item, Source, parsing, png, required
from fsl_wfrm.episodes.spec import ClassSpec
from fsl_wfrm.errors import InputError
from fsl_wfrm.images.decoding import decode
from fsl_wfrm.images.folders import File, Folder

logger = logging.getLogger(__name__)

# ImageNet's red is about 16 levels above its blue, on average.
_CLEARLY_REDDER = 8

Names = Callable[[str, Sequence[int]], list[str] | None]
"""The names of a split's labels, for a file that gives none."""


def pickled(
    paths: Mapping[str, str], names: Names | None = None
) -> Callable[[Folder], Callable[[], Source] | None]:
    """One pickle for each split, with its labels and its RGB pixels."""

    def read(root: Folder, files: Mapping[str, File]) -> Source:
        contents = {split: read_pickle(file) for split, file in files.items()}
        rows = {split: _rows(files[split], contents[split], split, names) for split in files}

        def load(split: str) -> Any:
            content = contents[split]
            return _pixels(content["image_data" if "class_dict" in content else "data"])

        return _source(root, rows, files.__getitem__, load)

    def form(root: Folder) -> Callable[[], Source] | None:
        files = {split: file for split, path in paths.items() if (file := root.file(path))}
        return partial(read, root, files) if files else None

    return form


def tiered(root: Folder) -> Callable[[], Source] | None:
    """A pickle of labels for each split, beside a pickle of PNG files or an array."""
    labels = split_files(root, "{}_labels.pkl")
    pngs, arrays = split_files(root, "{}_images_png.pkl"), split_files(root, "{}_images.npz")

    def file(split: str) -> File:
        return required(root, f"{split}_images_png.pkl", f"{split}_images.npz")

    def load(split: str) -> Any:
        if split in pngs:
            return [memoryview(buffer).tobytes() for buffer in read_pickle(pngs[split])]
        with file(split).open() as stream, np.load(stream, allow_pickle=False) as archive:
            return _as_rgb(_pixels(archive["images"]), file(split).name)

    def read() -> Source:
        for split in pngs | arrays:
            required(root, f"{split}_labels.pkl")
        rows = {split: _rows(each, read_pickle(each), split) for split, each in labels.items()}
        return _source(root, rows, file, load)

    return read if labels and (pngs or arrays) else None


def has_tiered_labels(root: Folder) -> bool:
    """Anybody's arrays may have these files' names, so the labels must be Ren's, or as many."""
    if split_files(root, "{}_images_png.pkl"):
        return True
    for split, file in split_files(root, "{}_labels.pkl").items():
        with suppress(InputError), parsing(file.name):
            content, (count, _) = read_pickle(file), STANDARDS["tiered_imagenet"].sizes[split]
            if "label_general" in content or len(np.unique(content["labels"])) == count:
                return True
    return False


def cifar_names(split: str, labels: Sequence[int]) -> list[str] | None:
    """MetaOptNet keeps CIFAR-100's own labels, but a copy that was renumbered does not."""
    split_of = STANDARDS["cifar_fs"].split_of
    names = {n: name for n, name in enumerate(CIFAR_100) if split_of(name) == split}
    return [names[label] for label in labels] if names.keys() >= set(labels) else None


def _rows(
    file: File, content: Any, split: str, fallback: Names | None = None
) -> dict[str, list[int]]:
    """Each class's rows in the array."""
    with parsing(file.name):
        if "class_dict" in content:
            return {text(k): sorted(map(int, rows)) for k, rows in content["class_dict"].items()}
        labels = np.asarray(content["label_specific" if "label_specific" in content else "labels"])
        present = np.unique(labels).tolist()
        if "label_specific_str" in content:
            names = [text(content["label_specific_str"][label]) for label in present]
        elif "catname2label" in content:
            by_label = {label: text(name) for name, label in content["catname2label"].items()}
            names = [by_label[label] for label in present]
        elif labels.dtype.kind in "SU":
            names = list(map(text, present))
        else:
            known = fallback(split, present) if fallback else None
            names = known or [numbered(split, position) for position in range(len(present))]
        # Words need not be unique: ImageNet has a crane that is a bird, and one that is a machine.
        unique = {
            label: name if names.count(name) == 1 else f"{name} {label}"
            for label, name in zip(present, names, strict=True)
        }
        return {name: np.flatnonzero(labels == label).tolist() for label, name in unique.items()}


def _pixels(content: Any) -> np.ndarray:
    pixels = np.asarray(content)
    if pixels.dtype != np.uint8 or pixels.shape[3:] != (3,) or not pixels.size:
        raise ValueError(f"it holds {pixels.dtype} {pixels.shape}, not uint8 colour images")
    return pixels


def _as_rgb(pixels: np.ndarray, name: str) -> np.ndarray:
    """The arrays are BGR, as OpenCV made them. Colours are no proof of another order."""
    first, _, last = pixels[:: max(1, len(pixels) // 2000)].mean(axis=(0, 1, 2))
    if first - last >= _CLEARLY_REDDER:
        logger.warning(
            "%s is read as BGR, but its first channel is the brighter by %.0f levels, as "
            "ImageNet's red is. If this copy was saved as RGB, it needs --dataset tiered_imagenet "
            "--bands 3,2,1.",
            name,
            first - last,
        )
    return pixels[..., ::-1]


def _source(
    root: Folder,
    rows: Mapping[str, Mapping[str, Sequence[int]]],
    file: Callable[[str], File],
    load: Callable[[str], Any],
) -> Source:
    held: dict[str, Any] = {}

    def items(entry: ClassSpec) -> Iterator[Item]:
        split, name = entry.split, file(entry.split).name
        if split not in held:
            held.clear()  # One split of tieredImageNet takes up to 9.5 GB.
            with parsing(name):
                held[split] = load(split)
                used = sorted(row for members in rows[split].values() for row in members)
                if used != list(range(len(held[split]))):
                    raise ValueError(f"its {len(held[split])} images do not match its labels")
        for row in rows[split][entry.name]:
            image = held[split][row]  # A view would keep the whole array alive.
            yield f"{name}, image {row}", image if isinstance(image, bytes) else image.copy()

    def images(entry: ClassSpec) -> Images:
        file(entry.split)  # If it is missing, say so before any work.
        return Images(len(rows[entry.split][entry.name]), partial(items, entry))

    return source_of(root, rows, images, _encode)


def _encode(name: str, image: bytes | np.ndarray) -> bytes:
    if isinstance(image, bytes):
        decode(image, name)
        return image
    return png(image, level=3)
