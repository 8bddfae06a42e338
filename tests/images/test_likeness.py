import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from fsl_wfrm.images import likeness
from fsl_wfrm.images.alignment import Details
from fsl_wfrm.images.decoding import squash
from fsl_wfrm.images.likeness import (
    Hashes,
    find_groups,
    group_images,
    join,
    short_hashes,
    thumbnail,
)
from tests.helpers import encoded, scene


def noisy(image):
    pixels = np.random.default_rng(0).normal(image, 10)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


CHANGES = {
    "darker": lambda image: ImageEnhance.Brightness(image).enhance(0.5),
    "noisy": noisy,
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(1.5)),
    "recompressed": lambda image: Image.open(io.BytesIO(encoded(image, "JPEG", quality=25))),
    "shifted": lambda image: image.crop((10, 6, image.width, image.height)),
    "mirrored": ImageOps.mirror,
    "turned": lambda image: image.rotate(90, expand=True),
    "tilted": lambda image: image.rotate(12, Image.Resampling.BILINEAR),
}


def small(image):
    return thumbnail(squash(image, 112))


@pytest.fixture(scope="module")
def photos(flowers):
    return [Image.open(path).convert("RGB") for own in flowers.values() for path in own[:6]]


@pytest.mark.parametrize("change", CHANGES)
def test_real_photographs_are_grouped_with_their_copies_and_no_others(change, photos):
    copies = map(CHANGES[change], photos[::3])
    groups = find_groups(list(map(small, [*photos, *copies])))
    assert len(set(groups[:30])) == 30
    assert groups[30:].tolist() == groups[:30:3].tolist()


def test_a_hash_knows_copies_from_other_photographs(photos):
    hashes = Hashes(short_hashes(list(map(small, photos[::2])), np.arange(15)))
    for change in ("darker", "noisy", "recompressed", "mirrored", "turned"):
        assert all(hashes.has_near_copy(small(CHANGES[change](photo))) for photo in photos[::2])
    assert not any(hashes.has_near_copy(small(photo)) for photo in photos[1::2])


def test_stored_hashes_keep_their_meaning():
    assert Hashes([("0f1248175cca8eecf5099a0b1b4cd03a", 3)]).has_near_copy(small(scene(0)))


def test_a_hash_that_different_objects_share_marks_no_copy():
    swatches = [np.full((64, 64), level, np.uint8) for level in (40, 90, 140)]
    hashes = Hashes(short_hashes([*swatches[:2], small(scene(0))], np.arange(3)))
    assert not hashes.has_near_copy(swatches[2])
    assert hashes.has_near_copy(small(scene(0, copy=0).rotate(90)))


def test_exact_copies_do_not_hide_near_copies():
    images = [scene(0)] * 60 + [scene(1), noisy(scene(1)), scene(2)]
    digests, given = ["same"] * 60 + list("abc"), [None] * 63
    groups = group_images(digests, list(map(small, images)), [0] * 63, given)
    assert groups.tolist() == [0] * 60 + [1, 1, 2]


def test_blank_images_are_no_error():
    blanks = [np.full((64, 64), level, np.uint8) for level in (0, 0, 128, 255)]
    assert len(set(find_groups([*blanks, small(scene(0)), small(scene(1))])[3:])) == 3


def test_the_pairs_that_are_aligned_grow_in_proportion_to_the_images(monkeypatch):
    pairs, match = [], Details.match
    monkeypatch.setattr(Details, "match", lambda d, a, b: pairs.append(len(a)) or match(d, a, b))
    monkeypatch.setattr(likeness, "_WINDOW", 40)
    groups = find_groups([small(scene(number, copy)) for number in range(50) for copy in range(4)])
    assert groups.reshape(50, 4).std(axis=1).max() == 0
    assert (len(set(groups)), sum(pairs) < 8 * 200) == (50, True)


KEYS = st.sampled_from([None, "a", "b", "c", 1])


@given(st.lists(st.tuples(KEYS, KEYS), min_size=1, max_size=8))
def test_joining_is_the_closure_of_sharing_a_key(rows):
    linked = np.eye(len(rows), dtype=bool)
    for column in zip(*rows, strict=True):
        linked |= [[one is not None and one == other for other in column] for one in column]
    groups = join(len(rows), *zip(*rows, strict=True))
    assert np.array_equal(groups[:, None] == groups, np.linalg.matrix_power(linked, len(rows)))
