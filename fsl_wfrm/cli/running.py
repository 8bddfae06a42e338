"""What the commands that run a model on images share."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fsl_wfrm.cli.terminal import show_progress
from fsl_wfrm.errors import InputError
from fsl_wfrm.runtime.atomic import require_writable
from fsl_wfrm.runtime.progress import Progress

if TYPE_CHECKING:
    from fsl_wfrm.images.folders import File
    from fsl_wfrm.model.predict import Prediction

FORMATS = ("table", "csv", "json")
_KINDS = {".html": "an HTML page", ".npz": "a NumPy archive"}

Images = Annotated[list[Path], Argument(help="Image files, folders or zip archives.")]
Style = Annotated[str, Option("--format", help=f"{', '.join(FORMATS)}.")]
Precision = Annotated[
    str, Option(help="fp32, or bf16, fp16 or auto for speed at the cost of the later digits.")
]


def require_output(flag: str, path: Path, suffixes: Sequence[str], inputs: Iterable[Path]) -> None:
    """The suffix keeps a slip of the hand from writing over an image or a model."""
    if path.suffix.lower() not in suffixes:
        raise InputError(
            f"{flag} takes the name of a file to write, ending in {suffixes[0]}: not {path}."
        )
    require_writable(path, inputs=inputs, kind=_KINDS.get(suffixes[0]))


class Inference:
    """A model file made ready on a device, and the images that it could not read."""

    def __init__(self, path: Path, backbone: str | None, device: str, precision: str) -> None:
        from fsl_wfrm.images.decoding import UnreadableImage
        from fsl_wfrm.model.file import ModelFile
        from fsl_wfrm.model.stored import StoredModel

        self.estimator = StoredModel(ModelFile.read(path), backbone, device, precision)
        self.model, self.predictor = self.estimator._fitted(), self.estimator._predictor()
        self._unreadable: list[UnreadableImage] = []

    def on_paths(self, paths: Sequence[Path], *, quiet: bool = False) -> Iterator["Prediction"]:
        """Paths with no images are refused at once, before the first prediction is asked for."""
        from fsl_wfrm.images.datasets import required_images
        from fsl_wfrm.images.folders import find_images

        total = sum(1 for path in paths for _ in required_images(path))
        return self.on((file for path in paths for file in find_images(path)), total, quiet=quiet)

    def on(
        self, files: Iterable["File"], total: int, *, quiet: bool = False
    ) -> Iterator["Prediction"]:
        from fsl_wfrm.model.predict import predict

        with show_progress(quiet=quiet) as progress:
            for prediction in predict(self.predictor, files, self._unreadable.append):
                done = min(total, prediction.position + 1)
                progress(Progress("predicting", done, total, f"{done}/{total} images"))
                yield prediction

    def report_unreadable(self, *, skip: bool, found: bool = True) -> None:
        """Unless some result was `found`, there is nothing to go on with."""
        from fsl_wfrm.images.labelled import report_unreadable

        report_unreadable(self._unreadable, skip=skip)
        if not found:
            raise InputError("None of the images can be read.")
