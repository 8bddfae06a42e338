"""export."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsl_wfrm.cli import options, running
from fsl_wfrm.runtime.atomic import require_writable

logger = logging.getLogger(__name__)


def export(
    model: Annotated[Path, Argument(help="A model file made by `fit` or `dg`.")],
    out: Annotated[Path, Argument(help="The ONNX file to write.")],
    int8: Annotated[
        bool, Option("--int8", help="Round the weights to 8 bits: smaller, faster, less exact.")
    ] = False,
    check: Annotated[
        Path | None,
        Option(metavar="IMAGES", help="Print how often the export agrees with the model on these."),
    ] = None,
    features: Annotated[bool, Option("--features", help="Add the output `features`.")] = False,
    reject: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help="Add the outputs `familiarity` and `rejected`, as in predict. [default: as saved]",
        ),
    ] = None,
    no_reject: running.NoReject = False,
    backbone: options.MovedBackbone = None,
) -> None:
    """Write a fitted model as one ONNX file."""
    require_writable(out, inputs=[model, backbone], kind="an ONNX model")
    from fsl_wfrm.images.datasets import required_images
    from fsl_wfrm.model.file import ModelFile
    from fsl_wfrm.model.stored import StoredModel

    images = None if check is None else required_images(check)
    stored = StoredModel(ModelFile.read(model), backbone, "cpu")
    stored.reject = running.rejection(stored, reject, no_reject)
    agreement = stored.export(out, features=features, int8=int8, check=images)
    logger.info("Wrote %s, of %.1f MB.", out, out.stat().st_size / 1e6)
    if agreement is not None:
        print(agreement)
