"""Reading a store: one HDF5 file per dataset. docs/formats.md describes the layout."""

import json
import os
from pathlib import Path
from typing import IO, Self

import h5py
from PIL import Image

from fsl_wfrm.episodes.spec import ClassSpec, DatasetSpec
from fsl_wfrm.errors import InputError, first_line, require_format
from fsl_wfrm.images.decoding import decode
from fsl_wfrm.images.options import Decoding

FORMAT = "fsl-wfrm-store"
FORMAT_VERSION = 6

_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class Store:
    """A converted dataset, open for reading. Images are numbered from 0, class by class."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if not self.path.exists():
            raise InputError(
                f"The store {self.path} does not exist. Check the path, or make it with "
                "`fsl-wfrm convert`."
            )
        if not is_hdf5(self.path):
            raise self._not_a_store()
        self._open(self.path)

    def _open(self, file: Path | IO[bytes]) -> None:
        try:
            # A finished store never changes, and cluster file systems often refuse locks.
            self._file = h5py.File(file, "r", locking=False)
        except OSError as error:
            raise self._damaged(error) from error
        try:
            self._read_header()
        except Exception as error:
            self.close()
            if isinstance(error, InputError):
                raise
            raise self._damaged(error) from error

    def _read_header(self) -> None:
        attributes = self._file.attrs
        if _text(attributes.get("format")) != FORMAT:
            raise self._not_a_store()
        require_format(self.path, attributes.get("format_version"), FORMAT_VERSION)
        self.format_version = int(attributes["format_version"])
        self.fingerprint = _text(attributes["fingerprint"])
        header = json.loads(self._file["spec"][:].tobytes())
        classes = tuple(ClassSpec(**entry) for entry in header["classes"])
        self.spec = DatasetSpec(
            **header | {"classes": classes, "caveats": tuple(header["caveats"])}
        )
        # An older store keeps the pixels that it has always had.
        older = {"first_page": True, "always_on_white": True} if self.format_version < 6 else {}
        self.decoding = Decoding.of(**self.spec.decoding, **older)
        self._images, self._offsets = self._file["images"], self._file["offsets"]
        if len(self._offsets) != len(self) + 1 or self._offsets[-1] != len(self._images):
            raise ValueError("its index does not match its images")

    @property
    def name(self) -> str:
        return self.spec.name

    def __len__(self) -> int:
        return self.spec.starts[-1]

    def read(self, index: int) -> bytes:
        """The encoded file of one image."""
        if not 0 <= index < len(self):
            raise IndexError(f"{self.path} has images 0 to {len(self) - 1}, not {index}.")
        if not self._file:
            raise ValueError(f"{self.path} is closed.")
        try:
            start, end = self._offsets[index : index + 2]
            return bytes(self._images[start:end].data)
        except (OSError, RuntimeError) as error:
            raise self._damaged(error) from error

    def image(self, index: int) -> Image.Image:
        """One image, in RGB."""
        name = f"Image {index} of {self.path}"
        image = decode(self.read(index), name, self.decoding, verbatim=self.spec.official)
        return image.convert("RGB")

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type[Self], tuple[Path]]:
        """Another process opens the file for itself."""
        return type(self), (self.path.absolute(),)

    def _not_a_store(self) -> InputError:
        if self.path.is_file() and self.path.stat().st_size < len(_SIGNATURE):
            return self._damaged(ValueError("the file is empty or nearly so"))
        return InputError(
            f"{self.path} is not an fsl-wfrm store. Make one with `fsl-wfrm convert SOURCE OUT.h5`."
        )

    def _damaged(self, error: Exception) -> InputError:
        return InputError(
            f"The store {self.path} is truncated or damaged. Copy it again, or convert it again "
            f"with --overwrite. ({first_line(error)})"
        )


def is_hdf5(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE


def _text(attribute: object) -> str:
    return attribute.decode() if isinstance(attribute, bytes) else str(attribute)
