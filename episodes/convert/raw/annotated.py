"""Downloads whose labels are in an index, apart from the images."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from fsl_wfrm.episodes.convert.source import (
    Images,
    Item,
    Source,
    file_item,
    jpeg,
    official_jpeg,
    parsing,
    required,
)
from fsl_wfrm.episodes.convert.specs import Specs
from fsl_wfrm.images.decoding import UnreadableImage, decode
from fsl_wfrm.images.folders import Folder

Box = tuple[int, int, int, int]

COCO_ANNOTATIONS = ("instances_train2017.json", "annotations/instances_train2017.json")

_ENLARGEMENT = 1.2


def aircraft(root: Folder, specs: Specs) -> Source:
    """FGVC-Aircraft (Maji et al., 2013), cropped to its boxes."""
    data = root.folder("data") or root
    boxes: dict[str, Box] = {}
    with parsing(f"{data.name}/images_box.txt"):
        for image, numbers in _table(data, "images_box.txt").items():
            left, top, right, bottom = map(int, numbers.split())
            if not (0 <= left < right and 0 <= top < bottom):
                raise ValueError(f"the box of {image} is empty")
            boxes[image] = left, top, right, bottom
        variants = _table(data, "images_variant_trainval.txt")
        variants |= _table(data, "images_variant_test.txt")
        members = defaultdict(list)
        for image, variant in sorted(variants.items()):
            members[variant].append((f"images/{image}.jpg", boxes[image]))
    spec = specs.dataset("aircraft")
    return Source(spec, lambda entry: _listed_images(data, members[entry.name]), _cropped_aircraft)


def _table(folder: Folder, name: str) -> dict[str, str]:
    """The rest of each line, by its first word."""
    file = required(folder, name)
    with parsing(file.name), file.open() as stream:
        lines = stream.read().decode("utf-8-sig").splitlines()
        return dict(line.strip().split(maxsplit=1) for line in lines if line.strip())


def _cropped_aircraft(name: str, content: tuple[bytes, Box]) -> bytes:
    data, box = content
    return jpeg(decode(data, name, verbatim=True).convert("RGB").crop(box))


def coco(root: Folder, specs: Specs) -> Source:
    """MS COCO 2017 (Lin et al., 2014): one crop for each annotation."""
    import ijson  # Only this converter needs it, and a GPU machine may lack it.

    spec, file = specs.dataset("mscoco"), required(root, *COCO_ANNOTATIONS)
    # Streamed, because the whole file takes gigabytes as Python objects.
    with parsing(file.name), file.open() as stream:
        names = {entry["id"]: entry["name"] for entry in ijson.items(stream, "categories.item")}
        stream.seek(0)
        members = defaultdict(list)
        for note in ijson.items(stream, "annotations.item", use_float=True):
            x, y, width, height = map(float, note["bbox"])
            path = f"train2017/{note['image_id']:012d}.jpg"
            members[names[note["category_id"]]].append((path, (x, y, width, height)))
    return Source(spec, lambda entry: _listed_images(root, members[entry.name]), _cropped_object)


def _span(start: float, length: float, limit: int) -> tuple[int, int]:
    """One side of a box, enlarged about its centre, in whole pixels. Halves round to even."""
    start, length = start - 0.5 * length * (_ENLARGEMENT - 1), length * _ENLARGEMENT
    return max(0, round(start - 0.5)), min(limit, round(start + length - 0.5) + 1)


def _cropped_object(
    name: str, content: tuple[bytes, tuple[float, float, float, float]]
) -> bytes | None:
    data, (x, y, width, height) = content
    image = decode(data, name, verbatim=True)
    (left, right), (top, bottom) = _span(x, width, image.width), _span(y, height, image.height)
    if left >= right or top >= bottom:
        return None
    return jpeg(image.crop((left, top, right, bottom)))


def is_fungi(root: Folder) -> bool:
    return bool(root.file("train.json") and root.file("val.json") and root.folder("images"))


def fungi(root: Folder, specs: Specs) -> Source:
    """The FGVCx 2018 Fungi challenge, with its training and validation images pooled."""
    members = defaultdict(list)
    for name in ("train.json", "val.json"):
        file = required(root, name)
        with parsing(file.name), file.open() as stream:
            index = json.load(stream)
            labels = {note["image_id"]: note["category_id"] for note in index["annotations"]}
            for image in index["images"]:
                members[labels[image["id"]]].append((image["file_name"], None))
    # Species names repeat, so only the number identifies a class.
    return Source(
        specs.dataset("fungi"),
        lambda entry: _listed_images(root, members[_leading_number(entry.name)]),
        official_jpeg,
    )


def flowers(root: Folder, specs: Specs) -> Source:
    """Oxford's 102 flowers (Nilsback and Zisserman, 2008)."""
    from scipy.io import loadmat  # Slow to import, and every worker imports this module.

    file, members = required(root, "imagelabels.mat"), defaultdict(list)
    with parsing(file.name), file.open() as stream:
        for number, label in enumerate(loadmat(stream)["labels"].ravel(), start=1):
            members[int(label)].append((f"jpg/image_{number:05d}.jpg", None))
    return Source(
        specs.dataset("vgg_flower"),
        lambda entry: _listed_images(root, members[_leading_number(entry.name)]),
        official_jpeg,
    )


def _listed_images(root: Folder, entries: Sequence[tuple[str, Any]]) -> Images:
    """The files that exist, of those listed. An entry's detail, if any, travels with its bytes."""

    def items() -> Iterator[Item]:
        for path, detail in entries:
            if file := root.file(path):
                name, data = file_item(file)
                plain = detail is None or isinstance(data, UnreadableImage)
                yield name, data if plain else (data, detail)

    return Images(sum(root.file(path) is not None for path, _ in entries), items)


def _leading_number(name: str) -> int:
    """The label in a class name such as "090.canna lily"."""
    return int(name.partition(".")[0])
