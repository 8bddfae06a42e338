"""evaluate."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsl_wfrm.cli import options
from fsl_wfrm.cli.terminal import show_progress
from fsl_wfrm.errors import InputError
from fsl_wfrm.report.render import render

logger = logging.getLogger(__name__)


def _refuse_models(stores: list[Path]) -> list[Path]:
    """As the arguments are parsed, so that it comes before any complaint about --out."""
    for path in stores:
        if path.is_file() and path.suffix != ".h5":
            from fsl_wfrm.model.file import is_model_file

            if is_model_file(path):
                raise InputError(
                    f"{path} is a fitted model, and `evaluate` compares methods over episodes. To "
                    f"measure a model, run: fsl-wfrm score {path} LABELLED_IMAGES"
                )
    return stores


def evaluate(
    stores: Annotated[
        list[Path], Argument(help="Stores, class folders, zips or lists.", callback=_refuse_models)
    ],
    out: Annotated[Path, Option(help="The run folder. Scores already in it are kept.")],
    method: Annotated[
        str, Option(help=f"Methods to compare, separated by commas: {options.METHODS}")
    ] = "protonet,ett,fgsm-f,wfrm",
    episodes: options.Episodes = 600,
    paper: options.Paper = False,
    split: options.Split = "test",
    protocol: options.Protocol = "standard",
    way: options.Way = None,
    shot: options.Shot = None,
    query: options.Query = None,
    flat: options.Flat = False,
    image_sampling: options.ImageSampling = None,
    disjoint: options.Disjoint = False,
    label_noise: Annotated[
        float, Option(metavar="SHARE", help="Give this share of each support set wrong labels.")
    ] = 0.0,
    seed: options.Seed = 0,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Do only every Nth episode, starting from I.")
    ] = None,
    backbone: Annotated[
        str | None,
        Option(help=f"{options.BACKBONES} [default: dinov2-small; dino-vits16 with --paper]"),
    ] = None,
    seen: Annotated[
        str | None,
        Option(
            metavar="NAME,...",
            help="The datasets that the backbone was pretrained on, or none. dipa, url and tsa "
            "tune less on them. [default: ImageNet and its subsets]",
        ),
    ] = None,
    image_size: options.ImageSize = 224,
    steps: options.StepList = None,
    lr: options.RateList = None,
    rho: options.RhoList = None,
    alpha: options.AlphaList = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    compile: options.Compile = "auto",
    max_memory: options.MaxMemory = None,
    config: options.Config = None,
) -> None:
    """Score methods on the same episodes, and print accuracies with 95% intervals."""
    flags = {name: value for name, value in locals().items() if name != "config"}
    from fsl_wfrm.fewshot.evaluation.evaluate import evaluate
    from fsl_wfrm.runtime.shards import Shard

    own = Shard.parse(shard).within_torchrun()
    with show_progress(lines=own != Shard.parse(shard)) as progress:
        flags |= {"methods": flags.pop("method"), "shard": str(own)}
        run = evaluate(**flags, progress=progress)
    if own.count > 1 and run.unfinished():
        logger.info("Shard %s is done. `fsl-wfrm report %s` shows what the others have.", own, out)
    else:
        print(render(run, published=False))
