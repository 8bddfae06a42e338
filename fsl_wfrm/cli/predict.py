"""predict."""

import logging
import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from fsl_wfrm.cli import options, running
from fsl_wfrm.cli.terminal import show_progress
from fsl_wfrm.errors import InputError, require_choice, require_integer

logger = logging.getLogger(__name__)


def predict(
    model: running.ModelOrExport,
    images: running.Images,
    style: running.Style = "table",
    top_k: running.TopK = 1,
    reject: running.Reject = None,
    no_reject: running.NoReject = False,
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
    require_integer("--top-k", top_k, 1, math.inf)
    if html is not None:
        running.require_output("--html", html, (".html", ".htm"), [model, *images])
    elif explain:
        raise InputError("--explain draws on the page of thumbnails. Add --html FILE.html.")
    from fsl_wfrm.inspection.listing import list_predictions
    from fsl_wfrm.inspection.pages import Gallery, write_predictions
    from fsl_wfrm.inspection.sorting import require_sortable, sorting
    from fsl_wfrm.model.predict import Prediction

    if sort_into is not None:
        require_sortable(sort_into, images)
    inference = running.Inference(model, backbone, device, precision)
    reject = running.rejection(inference.classifier, reject, no_reject)
    inference.model.require_classes(reject)
    classes, gallery = inference.model.classes, Gallery()
    explainer = None
    if explain:
        from fsl_wfrm.inspection.explain import heat

        explainer = partial(heat, inference.require_model_file("--explain")._predictor())
    # On a screen the results themselves show the progress, and a bar would garble them.
    quiet = sys.stdout.isatty()

    with ExitStack() as stack:
        if sort_into is None:
            sorter, stream = None, inference.on_paths(images, quiet=quiet)
        else:
            files = list(running.files_of(images))
            sorter = stack.enter_context(sorting(sort_into, classes, files))
            stream = inference.on(files, len(files), quiet=quiet)

        def predictions() -> Iterator[Prediction]:
            for prediction in stream:
                if html is not None:
                    gallery.add(prediction, float(prediction.probabilities.max()))
                if sorter and prediction.file:
                    sorter.add(prediction.file, prediction.choice(reject))
                yield prediction

        for line in list_predictions(predictions(), classes, style, top_k, reject):
            print(line, flush=True)
    if html is not None:
        with show_progress() as progress:
            write_predictions(html, gallery, classes, top_k, reject, explainer, progress)
        logger.info("Wrote %s.", html)
    inference.report_unreadable(skip=skip_unreadable)
