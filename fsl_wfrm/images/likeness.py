"""Which images show one object, from their pixels alone. docs/fit.md states the rule."""

import hashlib
from collections.abc import Hashable, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fsl_wfrm.images.alignment import SIDE, Details, Floats, Rows
from fsl_wfrm.images.pixels import Pixels

_CANDIDATES = 3
_WINDOW = 8192
"""An image is compared with at least this many on each side, in order of their fineness."""
_BLOCK = 64
_MOST_ASKED_OF_A_CLASS = 0.93
_BITS = 128
_RIVALS = 1000
_REACH = 26
"""The most bits in which the hash of a near-copy may differ."""


def image_digest(pixels: Pixels) -> str:
    """Enough to recognise the very same pixels, and too little to recover any."""
    return hashlib.sha256(pixels.tobytes()).hexdigest()[:16]


def thumbnail(pixels: Pixels) -> Pixels:
    """The grey [SIDE, SIDE] picture that the functions below compare."""
    grey = Image.fromarray(pixels).convert("L")
    return np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def join(count: int, *keys: Sequence[Hashable]) -> Rows:
    """[count] groups, from 0 up. Images that share any key, other than None, are in one group."""
    links = [(0, 0)]
    for own in keys:
        first: dict[Hashable, int] = {}
        links += [(first.setdefault(k, row), row) for row, k in enumerate(own) if k is not None]
    return _components(count, *np.array(links).T)


def group_images(
    digests: Sequence[str],
    thumbnails: Sequence[Pixels],
    labels: Sequence[Hashable],
    given: Sequence[str | None],
) -> Rows:
    """[N] groups, from 0 up, of exact copies, near-copies and images with one `given` group."""
    # Exact copies take no part in the search, where they would raise the bar for the others.
    _, rows, members = np.unique(digests, return_index=True, return_inverse=True)
    found = find_groups([thumbnails[row] for row in rows], [labels[row] for row in rows])
    return join(len(digests), given, found[members].tolist())


def find_groups(thumbnails: Sequence[Pixels], labels: Sequence[Hashable] | None = None) -> Rows:
    """[N] groups, from 0 up, of images that match in fine detail once they are aligned.

    Groups may span classes. The `labels` only show how alike different objects of a class are.
    """
    count = len(thumbnails)
    if count < 2:
        return np.zeros(count, int)
    details, everything = Details(thumbnails), np.arange(count)
    classes = join(count, [0] * count if labels is None else labels)
    needed = _needed_match(details, classes)
    groups, asking = everything, everything
    # A group that has grown looks again, since its own members took its candidates' places.
    while len(asking):
        one, other = _candidates(details, asking, groups)
        is_copy = details.match(one, other) > np.maximum(needed[one], needed[other])
        one, other = one[is_copy], other[is_copy]
        groups = _components(count, groups[one], groups[other])[groups]
        asking = np.unique(one)
    return np.unique(groups, return_inverse=True)[1]


def _needed_match(details: Details, classes: Rows) -> Floats:
    """[N]: the correlation above which an image's partner is a near-copy.

    Simple shapes, printed signs and a fixed camera all make different objects match well. So the
    bar rises with the lower quartile of random pairs, in the whole set and in the image's class.
    """

    def bar(matches: Floats) -> float:
        usual = float(np.clip(np.quantile(matches, 0.25), 0, 1))
        return 1 - max(0.55 * (1 - usual) ** 4, 0.005)

    def random_pairs(rows: Rows, most: int) -> tuple[Rows, Rows]:
        rows = np.random.default_rng(0).permutation(rows)[:most]
        return rows, np.roll(rows, 1)

    needed = np.full(len(classes), bar(details.match(*random_pairs(np.arange(len(classes)), 64))))
    for label in np.flatnonzero(np.bincount(classes) > 1):
        rows = np.flatnonzero(classes == label)
        # The cap is for a class that is all copies of one image.
        own = min(bar(details.match(*random_pairs(rows, 24))), _MOST_ASKED_OF_A_CLASS)
        needed[rows] = np.maximum(needed[rows], own)
    return needed.astype(np.float32)


def _candidates(details: Details, asking: Rows, groups: Rows) -> tuple[Rows, Rows]:
    """Each asking image, beside the few in other groups whose outlines are most like its own."""
    order = details.fineness.argsort(kind="stable")
    outlines, places = details.outlines[order], np.sort(order.argsort()[asking])
    ones, others = [], []
    for start in range(0, len(places), _BLOCK):
        own = places[start : start + _BLOCK]
        window = slice(max(0, own[0] - _WINDOW), own[-1] + _WINDOW + 1)
        rows, near = order[own], order[window]
        posed = details.posed(rows)
        likeness = (np.concatenate(posed) @ outlines[window].T).reshape(*posed.shape[:2], -1).max(1)
        likeness[groups[rows, None] == groups[near]] = -2
        few = min(_CANDIDATES, len(near))
        ones.append(rows.repeat(few))
        others.append(near[np.argpartition(-likeness, few - 1)[:, :few]].ravel())
    one, other = np.concatenate(ones), np.concatenate(others)
    is_new = groups[one] != groups[other]
    return one[is_new], other[is_new]


def _components(count: int, one: Rows, other: Rows) -> Rows:
    ends = one.astype(np.int32), other.astype(np.int32)  # SciPy 1.11 misreads wider ones.
    links = coo_array((np.ones(len(one)), ends), shape=(count, count))
    return np.asarray(connected_components(links, directed=False)[1], int)


def short_hashes(thumbnails: Sequence[Pixels], groups: Rows) -> list[tuple[str, int]]:
    """Each image's 128-bit hash, and in how many bits a near-copy's may differ from it.

    That reach stays well short of the nearest other object, in any pose, so that new objects are
    not taken for copies where all images look alike. It is −1 if another object has the same hash.
    """
    details, reaches = Details(thumbnails), []
    signs, step = _signs(details.outlines), 1 + len(groups) // _RIVALS
    for start in range(0, len(signs), _BLOCK):
        rows = np.arange(start, min(start + _BLOCK, len(signs)))
        distances = (_BITS - (_signs(details.posed(rows)) @ signs[::step].T).max(axis=1)) / 2
        distances[groups[rows, None] == groups[::step]] = _BITS
        nearest = distances.min(axis=1)
        reaches += np.where(nearest > 0, np.minimum(0.4 * nearest, _REACH), -1).astype(int).tolist()
    hashes = [np.packbits(row > 0).tobytes().hex() for row in signs]
    return list(zip(hashes, reaches, strict=True))


class Hashes:
    """Recognises near-copies of the images that `short_hashes` was given."""

    def __init__(self, hashes: Sequence[tuple[str, int]]) -> None:
        packed = np.frombuffer(bytes.fromhex("".join(text for text, _ in hashes)), np.uint8)
        self._signs = 2 * np.unpackbits(packed).reshape(-1, _BITS).astype(np.float32) - 1
        self._reaches = np.array([reach for _, reach in hashes])

    def has_near_copy(self, small: Pixels) -> bool:
        """Of one `thumbnail`, which may be mirrored or turned."""
        if not len(self._reaches):
            return False
        signs = _signs(Details([small]).posed(np.zeros(1, int))[0])
        return bool(((_BITS - signs @ self._signs.T) / 2 <= self._reaches).any())


def _signs(outlines: Floats) -> Floats:
    """On which side of each of some fixed planes they lie. Model files depend on the planes."""
    return np.where(outlines @ _planes(outlines.shape[-1]) > 0, np.float32(1), np.float32(-1))


@cache
def _planes(width: int) -> NDArray[np.float64]:
    return np.random.RandomState(0).normal(size=(width, _BITS))
