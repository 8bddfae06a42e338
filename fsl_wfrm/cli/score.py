"""score."""

import json
import logging
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fsl_wfrm.cli import options, running
from fsl_wfrm.errors import InputError, require_choice
from fsl_wfrm.report.tables import printable
from fsl_wfrm.runtime.atomic import require_writable, taking_turns
from fsl_wfrm.settings import GROUPINGS

if TYPE_CHECKING:
    from fsl_wfrm.model.model import Model

logger = logging.getLogger(__name__)


def score(
    model: running.ModelOrExport,
    labelled: Annotated[
        Path, Argument(help="Class folders, a zip of them, or a CSV or TSV of paths and labels.")
    ],
    style: running.Style = "table",
    html: Annotated[
        Path | None, Option(metavar="FILE.html", help="Also write a page, with the worst mistakes.")
    ] = None,
    calibrate_into: Annotated[
        Path | None,
        Option(metavar="NEW_MODEL", help="Also write the model, calibrated on these images."),
    ] = None,
    groups: Annotated[
        str, Option(help="auto, folders or none: which images count as one object, as in `fit`.")
    ] = "auto",
    columns: options.Columns = None,
    skip_unreadable: options.SkipUnreadable = False,
    backbone: options.MovedBackbone = None,
    device: options.Device = "auto",
    precision: running.Precision = "fp32",
) -> None:
    """Measure a fitted model on labelled images."""
    require_choice("format", style, running.FORMATS)
    require_choice("--groups", groups, GROUPINGS)
    if html is not None:
        running.require_output("--html", html, (".html", ".htm"), [model, labelled])
    from fsl_wfrm.images.labelled import read_labelled
    from fsl_wfrm.inspection.pages import Gallery
    from fsl_wfrm.model.scorecard import Scorecard, class_indices

    if calibrate_into is not None:
        require_writable(calibrate_into, inputs=[labelled, backbone], kind="a model")
    # An update that ended between our reading and our writing would be undone.
    with taking_turns(calibrate_into) if calibrate_into else nullcontext():
        inference = running.Inference(model, backbone, device, precision)
        inference.model.require_classes()
        stored = None
        if calibrate_into is not None:
            stored = inference.require_model_file("--calibrate-into")
            _require_nothing_lost(calibrate_into, stored._fitted())
        classes, by_folder = inference.model.classes, groups == "folders"
        files, labels, given = read_labelled(
            labelled, columns=columns, known=classes, folder_groups=by_folder
        )
        truths = class_indices(labels, classes)
        card = Scorecard(inference.model, is_grouped=groups != "none", keep_features=bool(stored))
        mistakes, found = Gallery(limit=60), False
        for prediction in inference.on(files, len(files)):
            truth, found = truths[prediction.position], True
            counts = card.add(prediction, truth, given[prediction.position])
            if counts and prediction.choice() != truth:
                mistakes.add(prediction, float(prediction.probabilities[truth]))
        inference.report_unreadable(skip=skip_unreadable, found=found)

        for warning in card.warnings():
            logger.warning(printable(warning))
        if style == "json":
            print(json.dumps(card.summary()))
        else:
            print(card.as_csv() if style == "csv" else card.as_text())
        if html is not None:
            from fsl_wfrm.inspection.pages import write_scores

            write_scores(html, f"{model.name} on {labelled.resolve().name}", card, mistakes, truths)
            logger.info("Wrote %s.", html)
        if calibrate_into is not None and stored is not None:
            stored._adopt(card.calibrated(stored._fitted())).save(calibrate_into)
            logger.info("Wrote %s.", calibrate_into)


def _require_nothing_lost(path: Path, model: "Model") -> None:
    from fsl_wfrm.fewshot.fitting.updating import require_nothing_lost

    try:
        require_nothing_lost(path, model.support_digests() if model.kept else ())
    except InputError as error:
        raise InputError(
            f"{path} has kept images that would be lost. Give --calibrate-into another name."
        ) from error
