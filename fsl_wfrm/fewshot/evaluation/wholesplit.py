"""The queries of the all-way protocol, which every episode shares and memory may not hold."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import IO

import numpy as np
import torch
from torch import Tensor

from fsl_wfrm.errors import InputError
from fsl_wfrm.runtime.parallel import map_ahead

_BATCH = 64
_AHEAD = 4


class WholeSplit:
    """Gives them in batches. Their frozen features are made once, and wait in a temporary file."""

    def __init__(
        self,
        images: Sequence[int],
        decode: Callable[[Sequence[int]], Tensor],
        encode: Callable[[Tensor], Tensor],
    ) -> None:
        self._batches = [images[start : start + _BATCH] for start in range(0, len(images), _BATCH)]
        self._decode, self._encode = decode, encode
        self._file: IO[bytes] | None = None

    def pixels(self) -> Iterator[Tensor]:
        with closing(map_ahead(self._decode, self._batches, _AHEAD)) as decoded:
            yield from decoded

    def features(self) -> Iterator[Tensor]:
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            for pixels in self.pixels():
                _append(self._file, self._encode(pixels))
        self._file.seek(0)
        for _ in self._batches:
            yield torch.from_numpy(np.load(self._file))

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _append(file: IO[bytes], features: Tensor) -> None:
    try:
        np.save(file, features.numpy())
    except OSError as error:
        raise InputError(
            f"The queries' features cannot be written in {tempfile.gettempdir()}: {error}. Set "
            "TMPDIR to a folder with room."
        ) from error
