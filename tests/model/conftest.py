import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.helpers import picture, write_classes


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    """Folders of files that a careless reader gets wrong: `plain` ones, and some of `bands`."""
    root = tmp_path_factory.mktemp("awkward")
    plain, bands = root / "plain", root / "bands"
    for folder in (plain, bands):
        folder.mkdir()
    photo = picture(1, 50, (70, 45), noise=60)
    grey, exif = np.asarray(photo.convert("L")), Image.Exif()
    exif[0x0112] = 6
    photo.save(plain / "photo.jpg")
    photo.convert("CMYK").save(plain / "print.jpg")
    photo.save(plain / "rotated.jpg", exif=exif)
    photo.convert("P").save(plain / "palette.png", transparency=photo.convert("P").getpixel((0, 0)))
    for ink in ("black", "white"):
        drawing = Image.new("RGBA", photo.size, ink)
        drawing.putalpha(Image.fromarray(grey))
        drawing.save(plain / f"{ink} ink.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(plain / "deep.png")
    tifffile.imwrite(plain / "deep.tif", np.asarray(photo).astype(np.uint16) * 257)

    for label in range(3):  # The last is of no class.
        layers = [picture(label + shift, 50, (70, 45), noise=60) for shift in (0, 1)]
        values = np.dstack(layers).astype(np.uint16) * 4
        if label == 2:
            values[:] = [1023, 0, 0, 0, 0, 0]
        options = {"photometric": "minisblack", "planarconfig": "contig"}
        tifffile.imwrite(bands / f"{label}.tif", values, **options)
    return root


@pytest.fixture(scope="session")
def shipped(tiny, tmp_path_factory):
    """A folder with `photos`, their calibrated `birds.safetensors`, and its `birds.onnx`."""
    root = tmp_path_factory.mktemp("shipped")
    photos = write_classes(root / "photos", {"cat": 5, "dog": 5, "élan": 5}, noise=60)
    classifier = tiny(method="instant", keep_images=True).fit(photos)
    classifier.save(root / "birds.safetensors")
    classifier.export(root / "birds.onnx")
    return root


@pytest.fixture(scope="session")
def scientific(tiny, awkward, tmp_path_factory):
    """The same two files, of a model that reads three of six ten-bit bands, and rejects."""
    root = tmp_path_factory.mktemp("scientific")
    stated = {"pixel_range": (0, 1023), "bands": (5, 1, 3)}
    layers = [
        np.dstack([picture(label + shift, index, noise=60) for shift in (0, 1)]).astype("u2") * 4
        for label in range(2)
        for index in range(6)
    ]
    classifier = tiny(method="protonet", reject=0.05, **stated).fit(layers, [3] * 6 + [7] * 6)
    classifier.save(root / "birds.safetensors")
    classifier.export(root / "birds.onnx", features=True)
    return root
