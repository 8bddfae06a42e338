"""Decoding every image of a domain once, which also checks it and gives its fingerprint."""

import hashlib
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import Tensor

from fsl_wfrm.dg.domains.domain import Domain
from fsl_wfrm.episodes.store import Store, is_hdf5
from fsl_wfrm.errors import InputError
from fsl_wfrm.images.decoding import UnreadableImage, decode, squash
from fsl_wfrm.images.folders import File
from fsl_wfrm.images.options import AS_SAVED, Decoding
from fsl_wfrm.images.pixels import Pixels, with_one_scale
from fsl_wfrm.images.survey import Glance, glance, warn_of_losses
from fsl_wfrm.runtime.parallel import map_ahead
from fsl_wfrm.runtime.progress import Meter

_CHUNK = 32


@dataclass(frozen=True)
class Loaded:
    domain: Domain
    """Without the images that could not be read."""
    pixels: Pixels
    """[images, size, size, 3], mapped from a temporary file, so it need not fit in memory."""
    fingerprint: str
    decoding: Decoding
    digests: tuple[bytes, ...]
    """Of each image's pixels."""
    features: Tensor | None = None
    """[images, width], from a frozen backbone. Training then sees these in place of pixels."""


def with_stores(decoding: Decoding, paths: Sequence[Path]) -> Decoding:
    """Stores bring the range and the bands that they were converted with, unless flags differ."""
    stored, stores, has_older = set(), list(filter(is_hdf5, paths)), False
    for path in stores:
        with Store(path) as store:
            stored.add(Decoding.of(**store.decoding.stated() | decoding.stated()))
            has_older |= store.decoding.first_page
    if len(stored) > 1:
        raise InputError(
            "The stores were converted with different --pixel-range or --bands, but a model reads "
            "all images in one way. Give those flags here, or convert the stores alike."
        )
    is_older = has_older and len(stores) == len(paths)
    return replace(next(iter(stored), decoding), first_page=is_older, always_on_white=is_older)


def settled(decoding: Decoding, domains: Sequence[Domain]) -> Decoding:
    """With one white for the integer images of all the domains."""
    return with_one_scale(decoding, (file for domain in domains for file in domain.files))


def load(
    domain: Domain,
    size: int,
    meter: Meter,
    on_unreadable: Callable[[UnreadableImage], None],
    decoding: Decoding = AS_SAVED,
) -> Loaded:
    def read(file: File) -> tuple[bytes, Pixels, Glance] | UnreadableImage:
        try:
            content = file.read()
            image = decode(content, file.name, decoding)
            return hashlib.sha256(content).digest(), squash(image, size), glance(image)
        except UnreadableImage as error:
            return UnreadableImage(error.name, error.reason)

    chunks = (domain.files[i : i + _CHUNK] for i in range(0, len(domain.files), _CHUNK))
    results = (r for chunk in map_ahead(lambda c: list(map(read, c)), chunks) for r in chunk)
    digests = []
    digest, readable, glances = hashlib.sha256(), [], Counter[Glance]()
    with tempfile.TemporaryFile() as cache:
        for row, result in enumerate(results):
            if isinstance(result, UnreadableImage):
                on_unreadable(result)
            else:
                readable.append(row)
                digest.update(result[0])
                cache.write(result[1].data)
                digests.append(hashlib.sha256(result[1].data).digest())
                glances[result[2]] += 1
            meter.advance(1)
        if not readable:
            raise InputError(f'No image of the domain "{domain.name}" can be read. Replace it.')
        cache.flush()
        pixels = np.memmap(cache, np.uint8, "r", shape=(len(readable), size, size, 3))
    warn_of_losses(glances)
    if stated := replace(decoding, truncated=False).stated():  # Other pixels are other data.
        digest.update(json.dumps(stated).encode())
    if decoding.integer_white:
        digest.update(str(decoding.integer_white).encode())
    domain = domain.only(np.array(readable))
    parts = {part: rows.tolist() for part, rows in sorted(domain.official.items())}
    digest.update(json.dumps([domain.classes, domain.labels.tolist(), parts]).encode())
    return Loaded(domain, pixels, digest.hexdigest(), decoding, tuple(digests))
