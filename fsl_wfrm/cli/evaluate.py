"""evaluate."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fsl_wfrm.cli import options
from fsl_wfrm.cli.expand import takes
from fsl_wfrm.cli.terminal import show_progress
from fsl_wfrm.errors import InputError
from fsl_wfrm.report.render import render
from fsl_wfrm.runtime.atomic import is_of_kind
from fsl_wfrm.settings import BACKBONE, BACKBONES, Hardware, Naming, Pretrained, Sampling

logger = logging.getLogger(__name__)

METHODS = (
    "protonet, protonet-euclidean, instant, ett, fgsm-f, wfrm, wfrm-plus, dipa, ln-tune, lora, "
    "linear-probe, pmf, full, url, tsa, deta, zero-shot, instant+names, tip-adapter, gda. Add a "
    "perturbation as in lora+wfrm, or a setting as in fgsm-f@rho=0.51."
)
_SWEEP = "A list with commas is swept."
_STEPS = f"Fine-tuning steps. {_SWEEP} [default: the method's; 40 for wfrm]"
_RATE = (
    f"Learning rate. {_SWEEP} `paper` gives eTT's family the paper's rate for each dataset. "
    "[default: the method's; 0.001 for wfrm]"
)
_RHO = f"Perturbation radius. {_SWEEP} [default: 10; fgsm-f 0.01; wfrm-plus 0.7 of the spread]"
_ALPHA = f"Weight of the perturbed loss. {_SWEEP} [default: 0.5]"


def _refuse_models(stores: list[Path]) -> list[Path]:
    """As the arguments are parsed, so that it comes before any complaint about --out."""
    for path in stores:
        if path.is_file() and is_of_kind(path, "a model"):
            raise InputError(
                f"{path} is a fitted model, and `evaluate` compares methods over episodes. To "
                f"measure a model, run: fsl-wfrm score {path} LABELLED_IMAGES"
            )
    return stores


@takes(Pretrained, Naming, Sampling, Hardware, without=("backbone",))
def evaluate(
    stores: Annotated[
        list[Path], Argument(help="Stores, class folders, zips or lists.", callback=_refuse_models)
    ],
    out: Annotated[Path, Option(help="The run folder. Scores already in it are kept.")],
    method: Annotated[
        str, Option(help=f"Methods to compare, separated by commas: {METHODS}")
    ] = "protonet,ett,fgsm-f,wfrm",
    episodes: options.Episodes = None,
    paper: options.Paper = False,
    resize: Annotated[
        str, Option(help="bicubic or bilinear. With tiny images, it can move scores by points.")
    ] = "bicubic",
    label_noise: Annotated[
        float, Option(metavar="SHARE", help="Give this share of each support set wrong labels.")
    ] = 0.0,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Do only every Nth episode, starting from I.")
    ] = None,
    backbone: Annotated[
        str | None,
        Option(help=f"{BACKBONES} [default: {BACKBONE}; dino-vits16 with --paper]"),
    ] = None,
    seen: Annotated[
        str | None,
        Option(
            metavar="NAME,...",
            help="The datasets that the backbone was pretrained on, or none. dipa, url and tsa "
            "tune less on them. [default: ImageNet and its subsets]",
        ),
    ] = None,
    steps: Annotated[str | None, Option(metavar="N,...", help=_STEPS)] = None,
    lr: Annotated[str | None, Option(metavar="X,...", help=_RATE)] = None,
    rho: Annotated[str | None, Option(metavar="X,...", help=_RHO)] = None,
    alpha: Annotated[str | None, Option(metavar="X,...", help=_ALPHA)] = None,
    config: options.Config = None,
    **flags: Any,
) -> None:
    """Score methods on the same episodes, and print accuracies with 95% intervals."""
    flags |= {name: value for name, value in locals().items() if name not in ("config", "flags")}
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
