"""A folder's images, and their features as far as they are encoded."""

import hashlib
import json
import os
import re
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fsl_wfrm.errors import DivergenceError, InputError
from fsl_wfrm.fewshot.fitting.fitter import Fitter
from fsl_wfrm.fewshot.labelling.cache import Cache, Stamp
from fsl_wfrm.fewshot.labelling.sketch import sketch, sketch_widths
from fsl_wfrm.images.decoding import UnreadableImage, decode, squash
from fsl_wfrm.images.folders import File, find_images
from fsl_wfrm.images.likeness import image_digest
from fsl_wfrm.images.pixels import Pixels
from fsl_wfrm.images.survey import Glance, glance, warn_of_losses
from fsl_wfrm.runtime.devices import own_modes
from fsl_wfrm.runtime.parallel import map_ahead

MAX_IMAGES = 200_000
_SURVEYED = 100

# Bytes that are not text, line breaks, a backslash, or a space at the end.
_UNLISTABLE = re.compile(r"[\ud800-\udfff\r\n\\]|\s$")


def list_images(folder: Path) -> list[str]:
    """Names: paths from the folder, with forward slashes."""
    if not folder.exists():
        raise InputError(f"{folder} does not exist. Check the path.")
    if folder.is_file():
        raise InputError(f"{folder} is not a folder. Unpack it if it is an archive.")
    files = list(islice(find_images(folder), MAX_IMAGES + 1))
    if len(files) > MAX_IMAGES:
        raise InputError(
            f"{folder} has more than {MAX_IMAGES:,} images, which is the limit. Label a part of "
            "it, and run `predict` on the whole."
        )
    if not files:
        raise InputError(f"There are no images in {folder}. Check the path.")
    start = len(str(folder / "_")) - 1
    return [file.name[start:].replace(os.sep, "/") for file in files]


def shuffled(names: Iterable[str], purpose: bytes) -> list[str]:
    """In a random order, in which two names keep their places whatever others come or go."""
    return sorted(names, key=lambda name: hashlib.sha256(purpose + os.fsencode(name)).digest())


class Pool:
    """One thread at a time may encode while others read, since rows are only ever added."""

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self.folder = folder
        self.names: list[str] = []
        """In the order of encoding."""
        self.positions: dict[str, int] = {}
        self.unreadable: dict[str, str] = {}
        """The reason for each."""
        self.encoded: list[str] = []
        """The name of each row of `sketches`."""
        self.rows: dict[str, int] = {}
        self.encoder_lock = threading.RLock()
        self._sketches = torch.empty(0, 0)
        self._digests: dict[str, str] = {}
        self._pixels: dict[str, Pixels] = {}
        self._next = 0
        self._glances: Counter[Glance] = Counter()
        self._cache: Cache | None = None
        for name in shuffled(names, b"encode"):
            self.positions[name] = len(self.names)
            self.names.append(name)
            if _UNLISTABLE.search(name):
                self.unreadable[name] = "a list of labels cannot hold its name, so rename it"

    def path(self, name: str) -> Path:
        if not name.startswith("../"):
            return self.folder / name
        return Path(os.path.normpath(self.folder / name))

    @property
    def is_open(self) -> bool:
        return self._cache is not None

    @property
    def sketches(self) -> Tensor:
        return self._sketches[: len(self.encoded)]

    def open(self, root: Path, fitter: Fitter) -> None:
        """Encode as `fitter` does, and take up the features that were kept so in `root`."""
        self.fitter, self.widths = fitter, sketch_widths(fitter.frozen.widths)
        self._sketches = torch.empty(len(self.names), sum(self.widths))
        conventions = fitter.backbone.conventions
        recipe: list[object] = [fitter.backbone.fingerprint(), conventions.mean, conventions.std]
        recipe += [fitter.image_size, fitter.decoding.stored(), fitter.frozen.taps]
        key = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:12]
        cache = Cache(root / f"features-{key}.sqlite")
        for name, stamp, digest, short in cache.known():
            if name in self.positions and stamp == self._stamp(name):
                self._add(name, digest, short)
        self._cache = cache

    def close(self) -> None:
        if self._cache is not None:
            self._cache.close()

    def is_waiting(self, name: str) -> bool:
        return name in self.positions and name not in self.rows and name not in self.unreadable

    def waiting(self, count: int) -> list[str]:
        """The next names to encode."""
        while self._next < len(self.names) and not self.is_waiting(self.names[self._next]):
            self._next += 1
        rest = (self.names[position] for position in range(self._next, len(self.names)))
        return list(islice(filter(self.is_waiting, rest), count))

    def encode(self, names: Sequence[str]) -> None:
        """One batch."""
        assert self._cache is not None
        with self.encoder_lock:
            stamps = {name: self._stamp(name) for name in names if self.is_waiting(name)}
            pixels = self._read(list(stamps))
            digests = {name: image_digest(own) for name, own in pixels.items()}
            unseen = {d: pixels[n] for n, d in digests.items() if self._cache.sketch(d) is None}
            new = {}
            if unseen:
                features, sketches = self._encode(np.stack(list(unseen.values())))
                new = dict(zip(unseen, zip(features, sketches, strict=True), strict=True))
            self._cache.add([(name, stamps[name], digests[name]) for name in digests], new)
            for name, digest in digests.items():
                short = self._cache.sketch(digest)
                assert short is not None
                self._add(name, digest, short)

    def pixels(self, names: Sequence[str]) -> dict[str, Pixels]:
        """Of those that can be read. They stay in memory, so this is for labelled images."""
        self._pixels |= self._read([name for name in names if name not in self._pixels])
        return {name: self._pixels[name] for name in names if name in self._pixels}

    def _read(self, names: Sequence[str]) -> dict[str, Pixels]:
        """The pixels of those that can be read. The others join `unreadable`."""

        def read(name: str) -> tuple[Pixels, Glance] | None:
            try:
                picture = self.picture(name)
            except UnreadableImage as error:
                self.unreadable[name] = error.reason
                return None
            return squash(picture, self.fitter.image_size), glance(picture)

        found = {name: own for name, own in zip(names, map_ahead(read, names), strict=True) if own}
        # A few images may simply be dark, so the first hundred are judged together, and once.
        enough = min(_SURVEYED, len(self.names) - len(self.unreadable))
        if self._glances.total() < enough:
            self._glances.update(seen for _, seen in found.values())
            if self._glances.total() >= enough:
                warn_of_losses(self._glances)
        return {name: pixels for name, (pixels, _) in found.items()}

    def picture(self, name: str) -> Image.Image:
        """At its own size, and otherwise as the model sees it."""
        return decode(File.at(self.path(name)).read(), name, self.fitter.decoding)

    def features(self, names: Sequence[str]) -> Tensor:
        """[names, columns] of the frozen pass, from the disk."""
        assert self._cache is not None
        return self._cache.features([self._digests[name] for name in names])

    def _encode(self, pixels: Pixels) -> tuple[Tensor, Tensor]:
        """Their features and their sketches."""
        frozen = self.fitter.frozen
        with own_modes(frozen.encoder.device):
            features = frozen.encode(torch.from_numpy(pixels))
        if not features.isfinite().all():
            raise DivergenceError("The features are not finite. Check the backbone's weights.")
        return features, sketch(frozen.tapped(features), frozen.widths)

    def _add(self, name: str, digest: str, short: Tensor) -> None:
        row = len(self.encoded)
        self._sketches[row], self._digests[name] = short, digest
        self.encoded.append(name)
        self.rows[name] = row  # Last, since readers go by it.

    def _stamp(self, name: str) -> Stamp:
        with suppress(OSError):  # Reading it will say why.
            status = self.path(name).stat()
            return status.st_size, status.st_mtime_ns
        return -1, -1
