"""label."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsl_wfrm.cli import options
from fsl_wfrm.cli.expand import option
from fsl_wfrm.settings import BACKBONE, BACKBONES, Naming

logger = logging.getLogger(__name__)


def label(
    folder: Annotated[Path, Argument(metavar="UNLABELLED", help="A folder of images.")],
    out: Annotated[
        Path, Option(metavar="PROJECT", help="The folder for the labels, features and model.")
    ],
    classes: Annotated[
        str, Option(metavar="A,B,...", help="Classes to start with. The page can add more.")
    ] = "",
    labels: Annotated[
        Path | None, Option(metavar="SOURCE", help="Bring in labels from class folders or a list.")
    ] = None,
    columns: options.Columns = None,
    demo: Annotated[
        bool,
        Option("--demo", help="First fill UNLABELLED, a new folder, with digits to try it on."),
    ] = False,
    port: Annotated[int, Option(help="The port on 127.0.0.1. 0 is any that is free.")] = 0,
    browser: Annotated[bool, Option(help="Open the page, as well as printing its address.")] = True,
    backbone: Annotated[
        str | None, Option(help=f"{BACKBONES} [default: the project's, or {BACKBONE}]")
    ] = None,
    image_size: Annotated[
        int | None, Option(help="Pixels a side. [default: the project's, or as in fit]")
    ] = None,
    prompt: Annotated[list[str] | None, option(Naming, "prompt")] = None,
    pixel_range: options.PixelRange = None,
    bands: options.Bands = None,
    device: options.Device = "auto",
) -> None:
    """Label a folder's most useful images in your browser, and get a model as you go."""
    from fsl_wfrm.web.hosting import listen, require_web

    require_web("label")
    with ExitStack() as stack:
        listener = stack.enter_context(listen("127.0.0.1", port))
        from fsl_wfrm.fewshot.labelling.project import LabelProject
        from fsl_wfrm.fewshot.labelling.worker import Worker
        from fsl_wfrm.web.label import opened_in_browser, serving, work_until_interrupted

        if demo:
            from fsl_wfrm.fewshot.digits import CLASSES, IMAGE_SIZE, write_digits

            write_digits(folder)
            classes, image_size = classes or CLASSES, image_size or IMAGE_SIZE
        project = LabelProject(
            folder,
            out,
            classes=[name for name in classes.split(",") if name.strip()],
            labels=labels,
            columns=columns,
            backbone=backbone,
            image_size=image_size,
            prompt=prompt or None,
            pixel_range=pixel_range,
            bands=bands,
            device=device,
        )
        worker = Worker(stack.enter_context(project))
        url = stack.enter_context(serving(worker, listener))
        logger.info("Label at this address. Each label is saved at once, and Ctrl-C stops.")
        print(url, flush=True)
        if browser:
            stack.enter_context(opened_in_browser(url, project.storage.root))
        work_until_interrupted(worker)
    logger.info("%s has %d label(s).", out / "labels.csv", len(project.labels))
    if project.storage.model.exists() and project.is_model_saved:
        logger.info("%s is fitted on them.", out / "model.safetensors")
