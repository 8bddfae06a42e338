"""Real images with known groups, and their frozen features, for the benchmarks of `fit`.

DATA is the folder of archives that docs/development.md describes. Features are kept, so each set is
encoded once for each backbone and size.
"""

import csv
import io
import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor

from fsl_wfrm.fewshot.frozen import FrozenPass
from fsl_wfrm.images.decoding import squash
from fsl_wfrm.runtime.atomic import replacing

# The archive, the folder of the classes, and how many classes and images of each to take.
SOURCES = {
    "dtd": ("dtd", "dtd", 7, 40),
    "cu_birds": ("cu_birds", "cu_birds", 10, 40),
    "tiny_imagenet": ("tiny_imagenet", "tiny_imagenet", 10, 40),
    "omniglot": ("omniglot", "omniglot/images_background/Greek", 14, 20),
    "sketch": ("pacs", "pacs/images/sketch", 7, 40),
    "cartoon": ("pacs", "pacs/images/cartoon", 7, 40),
    "tiles": ("magnetic_tile", "magnetic_tile", 6, 60),
    "boards": ("pcb", "pcb", 2, 80),
    "flowers": ("flowers", "flowers", 5, 20),
    "gtsrb": ("gtsrb", "gtsrb", 8, 60),
}
WITHOUT_COPIES = ("dtd", "cu_birds", "tiny_imagenet", "omniglot", "sketch", "cartoon")
TUNING = (*WITHOUT_COPIES, "tiles", "boards")
COPIES = 3


@dataclass(frozen=True)
class ImageSet:
    paths: list[str]
    pixels: Tensor
    labels: Tensor
    groups: Tensor
    """The true object of each image."""
    features: Tensor
    widths: list[int]


def load(name: str, data: Path, frozen: FrozenPass, cache: Path) -> ImageSet:
    """A set of SOURCES. "NAME+copies" has 16 images a class, each with altered copies."""
    path = cache / f"{name}.pt"
    if not path.exists():
        paths, images, labels, groups = zip(*_rows(name, data), strict=True)
        size = frozen.encoder.image_size
        pixels = torch.from_numpy(np.stack([squash(image, size) for image in images]))
        found = {"paths": list(paths), "pixels": pixels, "widths": list(frozen.widths)}
        found |= {"labels": _numbered(labels), "groups": _numbered(groups)}
        found["features"] = torch.cat([frozen.encode(batch) for batch in pixels.split(64)])
        with replacing(path) as temporary:
            torch.save(found, temporary)
    return ImageSet(**torch.load(path))


def draw(images: ImageSet, objects: int, seed: int, way: int | None) -> tuple[Tensor, Tensor]:
    """The rows of so many objects in each class, and those of the same classes' other objects.

    A class keeps at least one object back.
    """
    random, labels, groups = np.random.default_rng(seed), images.labels, images.groups
    classes = torch.from_numpy(random.permutation(labels.unique())[:way])
    chosen: list[int] = []
    for label in classes:
        own = random.permutation(groups[labels == label].unique()).tolist()
        own.sort(key=lambda group: group not in chosen)  # An object may be in several classes.
        chosen += own[: min(objects, len(own) - 1)]
    is_chosen, in_classes = torch.isin(groups, torch.tensor(chosen)), torch.isin(labels, classes)
    return (in_classes & is_chosen).nonzero()[:, 0], (in_classes & ~is_chosen).nonzero()[:, 0]


def altered(image: Image.Image, random: np.random.Generator) -> Image.Image:
    """As an augmenting exporter writes it: mirrored, turned, cropped, lit, noisy and compressed."""
    if random.random() < 0.5:
        image = ImageOps.mirror(image)
    if random.random() < 0.3:
        image = image.rotate(90 * int(random.integers(1, 4)), expand=True)
    if random.random() < 0.5:
        image = image.rotate(random.uniform(-15, 15), Image.Resampling.BILINEAR)
    left, top, right, bottom = random.uniform(0, 0.06, 4) * np.tile(image.size, 2)
    image = image.crop((left, top, image.width - right, image.height - bottom))
    image = ImageEnhance.Brightness(image).enhance(random.uniform(0.75, 1.25))
    noisy = np.asarray(image) + random.normal(0, random.uniform(0, 8), (*image.size[::-1], 3))
    file = io.BytesIO()
    quality = int(random.integers(50, 95))
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=quality)
    return Image.open(file)


def _rows(name: str, data: Path):
    """Each image's path, picture, class and object."""
    name, _, copies = name.partition("+")
    archive, folder, way, each = SOURCES[name]
    random = np.random.default_rng(0)
    with zipfile.ZipFile(data / f"{archive}.zip") as zipped:
        classes: dict[str, list[PurePosixPath]] = {}
        for path in map(PurePosixPath, sorted(zipped.namelist())):
            if path.suffix and str(path.parent.parent) == folder:
                classes.setdefault(path.parent.name, []).append(path)
        tiles = {}
        if name == "tiles":
            table = zipped.read(f"{folder}/groups.csv").decode().splitlines()
            tiles = {f"{folder}/{row['path']}": row["group"] for row in csv.DictReader(table)}
        for label, paths in list(classes.items())[:way]:
            wanted = min(len(paths), 16 if copies else each)
            for index in sorted(random.choice(len(paths), wanted, replace=False)):
                path = paths[index]
                number = path.name.split("_")[0]
                known = {"tiles": tiles.get(str(path)), "boards": number, "gtsrb": label + number}
                group = known.get(name, str(path))
                image = Image.open(io.BytesIO(zipped.read(str(path)))).convert("RGB")
                yield str(path), image, label, group
                for copy in range(COPIES if copies else 0):
                    yield f"{path}#{copy}", altered(image, random), label, group


def _numbered(names) -> Tensor:
    return torch.from_numpy(np.unique(names, return_inverse=True)[1])
