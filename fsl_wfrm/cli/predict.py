"""predict."""

import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

from fsl_wfrm.cli import options, running
from fsl_wfrm.cli.terminal import show_progress
from fsl_wfrm.errors import InputError, require_choice, require_integer

logger = logging.getLogger(__name__)


def predict(
    model: options.ModelPath,
    images: running.Images,
    style: running.Style = "table",
    top_k: Annotated[int, Option(help="How many classes to list for each image.")] = 1,
    reject: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help='Say "none of these" of unfamiliar images, and of this share of known ones.',
        ),
    ] = None,
    sort_into: Annotated[
        Path | None, Option(metavar="FOLDER", help="Also copy each image to its label's folder.")
    ] = None,
    html: Annotated[
        Path | None,
        Option(metavar="FILE.html", help="Also write a page of thumbnails, least confident first."),
    ] = None,
    explain: Annotated[
        bool, Option("--explain", help="Add a heat map of the evidence to each thumbnail.")
    ] = False,
    skip_unreadable: options.SkipUnreadable = False,
    backbone: options.MovedBackbone = None,
    device: options.Device = "auto",
    precision: running.Precision = "fp32",
) -> None:
    """Label images with a fitted model."""
    require_choice("format", style, running.FORMATS)
    require_integer("--top-k", top_k, 1)
    if html is not None:
        running.require_output("--html", html, (".html", ".htm"), [model, *images])
    elif explain:
        raise InputError("--explain draws on the page of thumbnails. Add --html FILE.html.")
    from fsl_wfrm.inspection import sorting
    from fsl_wfrm.inspection.gallery import Gallery, write_predictions
    from fsl_wfrm.inspection.listing import list_predictions
    from fsl_wfrm.model.predict import Prediction

    if sort_into is not None:
        sorting.require_sortable(sort_into, images)
    inference = running.Inference(model, backbone, device, precision)
    inference.model.require_classes(reject)
    classes, gallery = inference.model.classes, Gallery()
    folders = sorting.label_folders(sort_into, classes) if sort_into else {}
    # On a screen the results themselves show the progress, and a bar would garble them.
    stream = inference.on_paths(images, quiet=sys.stdout.isatty())

    def predictions() -> Iterator[Prediction]:
        for prediction in stream:
            if html is not None:
                gallery.add(prediction, float(prediction.probabilities.max()))
            if folders and prediction.file:
                sorting.copy_into(folders[prediction.choice(reject)], prediction.file)
            yield prediction

    for line in list_predictions(predictions(), classes, style, top_k, reject):
        print(line, flush=True)
    if html is not None:
        explainer = inference.predictor if explain else None
        with show_progress() as progress:
            write_predictions(html, gallery, classes, top_k, reject, explainer, progress)
        logger.info("Wrote %s.", html)
    inference.report_unreadable(skip=skip_unreadable)
