"""suggest."""

import logging
from typing import Annotated

from typer import Option

from fsl_wfrm.cli import options, running
from fsl_wfrm.errors import require_choice, require_integer

logger = logging.getLogger(__name__)


def suggest(
    model: options.ModelPath,
    images: running.Images,
    count: Annotated[int, Option(help="How many images to suggest.")] = 20,
    style: running.Style = "table",
    skip_unreadable: options.SkipUnreadable = False,
    backbone: options.MovedBackbone = None,
    device: options.Device = "auto",
    precision: running.Precision = "fp32",
) -> None:
    """Choose the unlabelled images that are most worth labelling next."""
    require_choice("format", style, running.FORMATS)
    require_integer("--count", count, 1)
    from fsl_wfrm.inspection.listing import list_predictions
    from fsl_wfrm.inspection.suggest import suggest

    inference = running.Inference(model, backbone, device, precision)
    inference.model.require_classes()
    chosen = suggest(inference.on_paths(images), inference.model.support_digests(), count)
    for line in list_predictions(chosen, inference.model.classes, style, top_k=1):
        print(line)
    if len(chosen) < count:
        logger.info("Only %d image(s) are neither copies nor in the support set.", len(chosen))
    inference.report_unreadable(skip=skip_unreadable)
