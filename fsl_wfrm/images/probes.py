"""Made-up pictures of no class at all, from which a model learns what its own images are not."""

from collections.abc import Callable
from functools import cache

import numpy as np
from PIL import Image, ImageDraw

from fsl_wfrm.images.decoding import squash
from fsl_wfrm.images.pixels import Pixels

_SIDE = 224

Colour = str | tuple[int, ...]


def probes(size: int) -> Pixels:
    """[16, size, size, 3]: scribbles and shapes, in black and white and in colour, and clouds."""
    return np.stack([squash(picture, size) for picture in _pictures()])


@cache
def _pictures() -> list[Image.Image]:
    random = np.random.default_rng(0)

    def colour() -> Colour:
        return tuple(random.integers(0, 256, 3).tolist())

    def drawing(count: int, ink: Callable[[], Colour], ground: Colour, fill: bool) -> Image.Image:
        picture = Image.new("RGB", (_SIDE, _SIDE), ground)
        pen, margin = ImageDraw.Draw(picture), 0 if fill else 30
        for _ in range(count):
            start = random.uniform(margin, _SIDE - margin, 2)
            path = (start + random.normal(0, 28, (5, 2)).cumsum(axis=0)).ravel().tolist()
            if fill:
                pen.polygon(path, fill=ink())
            else:
                pen.line(path, fill=ink(), width=int(random.integers(1, 7)), joint="curve")
        return picture

    def cloud(smoothness: float, contrast: float, bands: int) -> Image.Image:
        frequencies = np.hypot(*np.meshgrid(np.fft.fftfreq(_SIDE), np.fft.fftfreq(_SIDE))) + 0.004
        spectrum = np.fft.fft2(random.normal(size=(bands, _SIDE, _SIDE))) / frequencies**smoothness
        noise = np.fft.ifft2(spectrum).real
        values = random.uniform(80, 170) + contrast * (noise - noise.mean()) / noise.std()
        pixels = values.clip(0, 255).astype(np.uint8).transpose(1, 2, 0).squeeze()
        return Image.fromarray(pixels).convert("RGB")

    pictures = []
    for count in (2, 10):
        for ink, ground in ((lambda: "black", "white"), (lambda: "white", "black")):
            pictures += [drawing(count, ink, ground, False), drawing(2 * count, ink, ground, True)]
        pictures.append(drawing(2 * count, colour, "white", True))
        pictures.append(drawing(20 * count, colour, colour(), True))
    for bands in (1, 3):
        pictures += [cloud(1.1, 25, bands), cloud(2, 40, bands)]
    return pictures
