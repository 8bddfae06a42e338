"""Whatever a Python caller holds images in, each is read with its own label."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from torch.utils.data import DataLoader, IterableDataset, Sampler, SubsetRandomSampler
from torchvision.datasets import ImageFolder

from fsl_wfrm import InputError
from fsl_wfrm.images.datasets import images_of, labelled_images
from fsl_wfrm.images.pixels import read_pixels
from tests.helpers import encoded, picture, write_classes

IMAGES = [picture(i % 2, i) for i in range(8)]
NAMES = ["cat", "dog"] * 4


def assert_same(images, expected=IMAGES):
    np.testing.assert_array_equal([p for _, p in read_pixels(list(images), 32)], expected)


def labels_of(source):
    labels = []
    assert_same(labelled_images(source, labels))
    return labels


def test_a_datasets_own_numbers_name_its_classes(tmp_path):
    class ByNumber(ImageFolder):
        def find_classes(self, directory):
            return ["0", "10", "2"], {"0": 0, "10": 10, "2": 2}

    dataset, labels = ByNumber(write_classes(tmp_path, {"0": 1, "10": 2, "2": 3})), []
    list(labelled_images(dataset, labels))
    assert labels == ["0", "10", "10", "2", "2", "2"]


class OwnShuffle(Sampler):
    def __iter__(self):
        return iter(torch.randperm(8).tolist())


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "batch_size": 3},
        {"shuffle": True, "batch_size": None},
        {"sampler": SubsetRandomSampler(range(8))},
        {"sampler": OwnShuffle()},
    ],
)
def test_a_shuffling_loader_is_matched_to_no_labels_but_its_own(options, tiny):
    torch.manual_seed(0)
    samples = [(np.array(image), name) for image, name in zip(IMAGES, NAMES, strict=True)]
    loader = DataLoader(samples, **options)
    classifier = tiny().fit(loader)
    for use in (classifier.fit, classifier.score, lambda X, _: classifier.predict(X)):
        with pytest.raises(InputError, match="loader shuffles"):
            use(loader, NAMES)
    assert_same(images_of(DataLoader(samples, 3, sampler=range(7, -1, -1))), IMAGES[::-1])


@pytest.mark.parametrize("buffer", [np.zeros((32, 32, 3), "u1"), torch.zeros(32, 32, 3).byte()])
def test_a_reused_buffer_is_read_as_it_was(buffer):
    class Camera(IterableDataset):
        def __iter__(self):
            for image in IMAGES:
                np.asarray(buffer)[:] = image
                yield buffer

    assert_same(images_of(Camera()))
    assert_same(images_of(iter(Camera())))


def test_the_frames_of_one_file_are_each_read():
    stack = Image.open(
        io.BytesIO(encoded(IMAGES[0], "TIFF", save_all=True, append_images=IMAGES[1:]))
    )
    assert_same(images_of(ImageSequence.Iterator(stack)))
    with pytest.raises(InputError, match="again and again"):
        images_of(list(ImageSequence.Iterator(stack)))


def test_a_copied_frame_keeps_its_orientation():
    exif = Image.Exif()
    exif[0x0112] = 3
    turned = (Image.open(io.BytesIO(encoded(image.rotate(180), exif=exif))) for image in IMAGES)
    assert_same(images_of(turned))


def test_bytes_and_file_objects(tmp_path):
    contents = list(map(encoded, IMAGES))
    streams = list(map(io.BytesIO, contents))
    for source in (contents, streams, streams, iter(streams), np.array(contents, object)):
        assert_same(images_of(source))
    (tmp_path / "a.png").write_bytes(contents[0])
    with (tmp_path / "a.png").open("rb") as file:
        for alone in (contents[0], file):
            assert_same(images_of(alone), IMAGES[:1])
    with pytest.raises(InputError, match="must be open"):
        images_of(file)


class HuggingFace(list):
    column_names = ("image", "label")

    @property
    def features(self):
        return {"image": None, "label": SimpleNamespace(names=["cat", "dog"])}


def test_hugging_faces_dictionaries(caplog):
    rows = [{"image": image, "label": i % 2} for i, image in enumerate(IMAGES)]
    assert labels_of(HuggingFace([*rows, {"image": IMAGES[0], "label": -1}])) == NAMES
    assert "1 unlabelled" in caplog.text
    undecoded = [row | {"image": {"bytes": encoded(row["image"]), "path": None}} for row in rows]
    batches = DataLoader([row | {"image": np.array(row["image"])} for row in rows], 3)
    for source in (rows, undecoded, batches, {"image": IMAGES, "label": [0, 1] * 4}):
        assert labels_of(source) == [0, 1] * 4
        assert_same(images_of(source))
    with pytest.raises(InputError, match=r'"train", "test".* splits'):
        labels_of({"train": rows, "test": rows})


def test_labels_in_python_meet_the_same_classes_in_folders(tiny, tmp_path):
    for i, image in enumerate(IMAGES):
        (tmp_path / str(i % 2)).mkdir(exist_ok=True)
        image.save(tmp_path / str(i % 2) / f"{i}.png")
    classifier = tiny().fit(IMAGES, [0.0, 1.0] * 4)
    assert classifier.score(tmp_path) == classifier.score(IMAGES, [0, 1] * 4) > 0.5


def test_too_many_pixels_are_refused_before_any_image_is_read(tiny):
    with pytest.raises(InputError, match=r"holding 500 images.*--max-memory"):
        tiny(image_size=1024, max_memory="1GB").fit(["unread.png"] * 500, [0, 1] * 250)
