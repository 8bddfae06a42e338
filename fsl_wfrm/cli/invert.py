"""invert."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsl_wfrm.cli import options, running
from fsl_wfrm.cli.terminal import show_progress
from fsl_wfrm.errors import InputError, require_between, require_integer
from fsl_wfrm.report.tables import aligned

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
    running.require_output("--out", out, (".html", ".htm"), [model, *images])
    from fsl_wfrm.inspection.inversion import invert_images
    from fsl_wfrm.inspection.pages import write_inversions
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
    write_inversions(out, inverted, thumbnail)
    lines = [["Image", "Label", "Feature", "Step", "P(label)", "MSE", "PSNR (dB)", "Mismatch"]]
    for name, label, _, reconstructions in inverted:
        lines += [[name, label, own.kind, *own.figures()] for own in reconstructions]
    print(aligned(lines, left=3))
    logger.info("Wrote %s.", out)
