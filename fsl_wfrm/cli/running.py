"""The flags and the steps that the commands which run a model on images share."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from typer import Argument, Option

from fsl_wfrm.cli.terminal import show_progress
from fsl_wfrm.errors import InputError
from fsl_wfrm.runtime.atomic import require_writable
from fsl_wfrm.runtime.progress import Progress

if TYPE_CHECKING:
    from fsl_wfrm.images.folders import File
    from fsl_wfrm.model.estimator import Classifier
    from fsl_wfrm.model.predict import Prediction
    from fsl_wfrm.model.stored import StoredModel

logger = logging.getLogger(__name__)

FORMATS = ("table", "csv", "json")
_KINDS = {".html": "an HTML page", ".npz": "a NumPy archive"}

ModelOrExport = Annotated[Path, Argument(help="A model file of `fit` or `dg`, or its ONNX export.")]
Images = Annotated[list[Path], Argument(help="Image files, folders or zip archives.")]
Style = Annotated[str, Option("--format", help=f"{', '.join(FORMATS)}.")]
Precision = Annotated[
    str, Option(help="fp32, or bf16, fp16 or auto for speed at the cost of the later digits.")
]
TopK = Annotated[int, Option(help="How many classes to list for each image.")]
Reject = Annotated[
    float | None,
    Option(
        metavar="SHARE",
        help='Say "none of these" of unfamiliar images, and of this share of known ones. '
        "[default: as saved or exported]",
    ),
]
NoReject = Annotated[
    bool, Option("--no-reject", help="Label every image, even if the model was saved to reject.")
]


def require_output(flag: str, path: Path, suffixes: Sequence[str], inputs: Iterable[Path]) -> None:
    """The suffix keeps a slip of the hand from writing over an image or a model."""
    if path.suffix.lower() not in suffixes:
        raise InputError(
            f"{flag} takes the name of a file to write, ending in {suffixes[0]}: not {path}."
        )
    require_writable(path, inputs=inputs, kind=_KINDS.get(suffixes[0]))


def files_of(paths: Sequence[Path]) -> Iterator["File"]:
    from fsl_wfrm.images.datasets import required_images

    return (file for path in paths for file in required_images(path))


def rejection(classifier: "Classifier", reject: float | None, no_reject: bool) -> float | None:
    """The share that the flags give, or else the model's own."""
    if no_reject and reject is not None:
        raise InputError("Give either --reject or --no-reject.")
    if reject is None and not no_reject and classifier.reject is not None:
        reject = classifier.reject
        logger.info("Rejecting at %g, as saved. --no-reject labels every image.", reject)
    return reject


class Inference:
    """A model of either kind, made ready, and the images that it could not read."""

    def __init__(self, path: Path, backbone: str | None, device: str, precision: str) -> None:
        from fsl_wfrm.images.decoding import UnreadableImage
        from fsl_wfrm.model.opening import open_model

        self.classifier = open_model(path, backbone, device, precision)
        self.model, self.runner = self.classifier._fitted(), self.classifier._predictor()
        self._unreadable: list[UnreadableImage] = []

    def require_model_file(self, task: str) -> "StoredModel":
        from fsl_wfrm.model.onnxmodel import OnnxModel

        if isinstance(self.classifier, OnnxModel):
            raise InputError(f"{task} needs the model file, and not its ONNX export. Give that.")
        return cast("StoredModel", self.classifier)

    def on_paths(self, paths: Sequence[Path], *, quiet: bool = False) -> Iterator["Prediction"]:
        """Paths with no images are refused at once, before the first prediction is asked for."""
        total = sum(1 for _ in files_of(paths))
        return self.on(files_of(paths), total, quiet=quiet)

    def on(
        self, files: Iterable["File"], total: int, *, quiet: bool = False
    ) -> Iterator["Prediction"]:
        from fsl_wfrm.model.predict import predict

        with show_progress(quiet=quiet) as progress:
            for prediction in predict(self.runner, files, self._unreadable.append):
                done = min(total, prediction.position + 1)
                progress(Progress("predicting", done, total, f"{done}/{total} images"))
                yield prediction

    def report_unreadable(self, *, skip: bool, found: bool = True) -> None:
        """Unless some result was `found`, there is nothing to go on with."""
        from fsl_wfrm.images.labelled import report_unreadable

        report_unreadable(self._unreadable, skip=skip)
        if not found:
            raise InputError("None of the images can be read.")
