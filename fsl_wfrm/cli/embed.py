"""embed."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from fsl_wfrm.cli import options, running
from fsl_wfrm.runtime.atomic import replacing

logger = logging.getLogger(__name__)


def embed(
    model: running.ModelOrExport,
    images: running.Images,
    out: Annotated[Path, Option(metavar="FILE.npz", help="Gets the arrays paths and features.")],
    skip_unreadable: options.SkipUnreadable = False,
    backbone: options.MovedBackbone = None,
    device: options.Device = "auto",
    precision: running.Precision = "fp32",
) -> None:
    """Write a fitted model's features of images."""
    running.require_output("--out", out, (".npz",), [model, *images])
    import numpy as np

    inference = running.Inference(model, backbone, device, precision)
    inference.classifier._require_features()
    rows = [(row.name, row.outputs["features"]) for row in inference.on_paths(images)]
    if rows:
        paths, features = map(np.array, zip(*rows, strict=True))
        with replacing(out, "a NumPy archive") as temporary, temporary.open("wb") as file:
            np.savez(file, paths=paths, features=features)
        count, width = features.shape
        logger.info("Wrote %s, with %d features for each of %d images.", out, width, count)
    inference.report_unreadable(skip=skip_unreadable, found=bool(rows))
