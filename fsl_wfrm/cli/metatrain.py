"""metatrain."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fsl_wfrm.cli import options
from fsl_wfrm.cli.expand import takes
from fsl_wfrm.cli.terminal import show_progress
from fsl_wfrm.report.tables import aligned
from fsl_wfrm.settings import Hardware, Pretrained, Sampling

logger = logging.getLogger(__name__)


@takes(Pretrained, Sampling, Hardware, without=("split", "image_sampling", "disjoint"))
def metatrain(
    store: Annotated[
        list[Path], Argument(help="Stores, folders or zips with train and val splits.")
    ],
    out: Annotated[Path, Option(help="The weights to write, such as omniglot.safetensors.")],
    episodes: Annotated[int, Option(help="Training episodes, with one step on each.")] = 2000,
    recipe: Annotated[
        str, Option(help="plain (Adam), or pmf (SGD, augmentation and a learned scale).")
    ] = "plain",
    head: Annotated[str, Option(help="cosine, or the original ProtoNet's euclidean.")] = "cosine",
    lr: Annotated[
        float | None, Option(help="The highest learning rate. [default: 2e-5; pmf 6.25e-6]")
    ] = None,
    validate_every: Annotated[int, Option(help="Episodes between validations.")] = 200,
    validation_episodes: Annotated[int, Option(help="Validation episodes of each store.")] = 100,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a training that had other settings.")
    ] = False,
    config: options.Config = None,
    **flags: Any,
) -> None:
    """Train a backbone on episodes, as a ProtoNet. Run it again to resume."""
    flags |= {name: value for name, value in locals().items() if name not in ("config", "flags")}
    from fsl_wfrm.fewshot.metatraining.metatrain import metatrain

    with show_progress() as progress:
        result = metatrain(**flags, progress=progress)
    lines = [
        (str(done), f"{accuracy:.2f}", "selected" * (done == result.selected))
        for done, accuracy in result.validations.items()
    ]
    print(aligned([("Episodes", "Validation (%)", ""), *lines], left=0))
    logger.info("Use it with --backbone %s.", out)
