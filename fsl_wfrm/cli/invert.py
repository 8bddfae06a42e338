"""invert."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsl_wfrm.cli import options
from fsl_wfrm.cli.terminal import show_progress
from fsl_wfrm.errors import InputError, require_between, require_integer
from fsl_wfrm.runtime.atomic import replacing, require_writable

logger = logging.getLogger(__name__)


def invert(
    model: Annotated[Path, Argument(help="A model file made by `dg`.")],
    images: Annotated[list[Path], Argument(help="Image files, folders or zip archives.")],
    out: Annotated[Path, Option(metavar="PAGE.html", help="The page to write.")],
    rho: Annotated[
        float | None, Option(help="The steps' L2 length. [default: as the model was trained]")
    ] = None,
    count: Annotated[int, Option(help="How many of the images, spread evenly over them.")] = 4,
    steps: Annotated[int, Option(help="Steps of optimisation for each image.")] = 100,
    smoothness: Annotated[float, Option(help="The weight of the smoothness prior.")] = 1.0,
    thumbnail: Annotated[
        int, Option(help="Pixels a side of the copy that pictures start from. 0 starts from grey.")
    ] = 16,
    skip_unreadable: options.SkipUnreadable = False,
    backbone: options.MovedBackbone = None,
    device: options.Device = "auto",
) -> None:
    """Picture an image's clean and worst-case features."""
    require_integer("--count", count, 1)
    require_integer("--steps", steps, 1)
    require_integer("--thumbnail", thumbnail, 0)
    require_between("--smoothness", smoothness, 0)
    require_between("--rho", rho or 0, 0)
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out takes the name of a page to write, ending in .html: not {out}.")
    require_writable(out, inputs=[model, *images], kind="an HTML page")
    from fsl_wfrm.inspection.inversion import invert_images
    from fsl_wfrm.inspection.inversion_page import page, table
    from fsl_wfrm.model.file import ModelFile

    file = ModelFile.read(model)
    if not file.is_from_dg:
        raise InputError(f"{model} was made by `fit`. Give a model from a `dg` run's folder.")
    with show_progress() as progress:
        inverted = invert_images(
            file.model(backbone),
            images,
            count=count,
            rho=rho,
            steps=steps,
            smoothness=smoothness,
            thumbnail=thumbnail,
            skip_unreadable=skip_unreadable,
            device=device,
            progress=progress,
        )
    with replacing(out) as temporary:
        temporary.write_text(page(inverted, thumbnail), encoding="utf-8", errors="backslashreplace")
    print(table(inverted).as_text())
    logger.info("Wrote %s.", out)
