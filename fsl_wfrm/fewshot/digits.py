"""The data of both demos: the digits that scikit-learn bundles (Alpaydin and Kaynak, 1998)."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from fsl_wfrm.episodes.convert.source import png
from fsl_wfrm.episodes.spec import ClassSpec, DatasetSpec
from fsl_wfrm.episodes.writer import write_store
from fsl_wfrm.errors import InputError
from fsl_wfrm.images.folders import is_junk

CLASSES = "one,two,three,four,five,six,seven,eight,nine,zero"
"""In the order of the page's keys."""
IMAGE_SIZE = 56


def convert_digits(out: Path) -> None:
    digits = load_digits()
    pixels = np.rint(digits.images * 255 / 16).astype(np.uint8)
    classes = tuple(ClassSpec(str(d), int((digits.target == d).sum())) for d in range(10))
    images = map(png, pixels[np.argsort(digits.target, kind="stable")])
    write_store(out, DatasetSpec("digits", classes), images)


def write_digits(folder: Path) -> None:
    """Into a new folder, or again into one that holds nothing else."""
    images = {f"digit-{row:04d}.png": own for row, own in enumerate(load_digits().images)}
    found = {path.name for path in folder.glob("*") if not is_junk(path.name)}
    if folder.is_file() or found - images.keys():
        raise InputError(f"{folder} holds other files. Give a new folder, or leave out --demo.")
    folder.mkdir(parents=True, exist_ok=True)
    for name in images.keys() - found:
        ink = Image.fromarray(np.rint(255 - images[name] * 255 / 16).astype(np.uint8))
        ink.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC).save(folder / name)
