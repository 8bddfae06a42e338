"""dg."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fsl_wfrm.cli import options as shared
from fsl_wfrm.cli.expand import takes
from fsl_wfrm.cli.terminal import show_progress
from fsl_wfrm.report.render import render
from fsl_wfrm.runtime.shards import Shard
from fsl_wfrm.settings import Hardware

logger = logging.getLogger(__name__)

_ALGORITHMS = (
    "erm, sam, ddaig, eisnet, groupdro, vrex, dann, rsc, mixup, cad, causirl, transfer, mldg, "
    "sfa, coral, swad, feature-critic, feature-critic-flat, crossgrad, reptile, metareg or "
    "pretrained."
)
_RECIPES = (
    "default, frozen, pacs, vlcs, officehome, domainbed, domainbed-mnist, rotated-mnist, "
    "feature-critic-pacs or decathlon."
)
_BACKBONES = "A timm model, alexnet, convnet, a ViT to freeze (dinov2-small), or a model from `dg`."


@takes(Hardware, without=("compile", "max_memory"))
def dg(
    data: Annotated[
        list[Path],
        Argument(
            help="A folder or zip of <domain>/<class>/, or a folder or store for each domain."
        ),
    ],
    out: Annotated[Path, Option(help="The run folder. What is already in it is kept.")],
    algorithm: Annotated[str, Option(metavar="LIST", help=_ALGORITHMS)] = "erm",
    perturbation: Annotated[
        str, Option(metavar="LIST", help="none, wfrm, fgsm or pgd; or wfrm-pixels and so on.")
    ] = "none",
    target: Annotated[
        str | None,
        Option(metavar="LIST", help="Domains to hold out, or none. [default: each in turn]"),
    ] = None,
    recipe: Annotated[str | None, Option(help=_RECIPES)] = None,
    heterogeneous: Annotated[
        bool | None, Option(help="Every domain has its own classes. Targets are held out together.")
    ] = None,
    seed: Annotated[int, Option(help="The first seed.")] = 0,
    seeds: Annotated[int | None, Option(help="How many seeds: DomainBed's trials.")] = None,
    selection: Annotated[
        str, Option(metavar="LIST", help="source, leave-one-out, or oracle, which sees the target.")
    ] = "source",
    search: Annotated[int | None, Option(help="Configurations in each random search.")] = None,
    splits: Annotated[str | None, Option(help="official or domainbed.")] = None,
    backbone: Annotated[str | None, Option(help=_BACKBONES)] = None,
    weights: Annotated[
        str | None, Option(help="The backbone's weights as a file, or random. [default: download]")
    ] = None,
    tune: Annotated[
        str | None, Option(metavar="LIST", help="all, offsets, or parts such as layer3,layer4.")
    ] = None,
    image_size: Annotated[int | None, Option(help="Pixels a side.")] = None,
    steps: Annotated[int | None, Option(help="The length of a training.")] = None,
    epochs: Annotated[int | None, Option(help="The same, in passes over the sources.")] = None,
    batch_size: Annotated[int | None, Option(help="Images of each source in a step.")] = None,
    validate_every: Annotated[int | None, Option(help="Steps between validations.")] = None,
    optimiser: Annotated[str | None, Option(help="sgd, adam or amsgrad.")] = None,
    augmentation: Annotated[str | None, Option(help="none, standard, domainbed or shift.")] = None,
    freeze_batch_norm: Annotated[bool | None, Option(help="Keep the first statistics.")] = None,
    lr: Annotated[str | None, Option(metavar="LIST", help="Learning rate.")] = None,
    weight_decay: Annotated[str | None, Option(metavar="LIST", help="Of all weights.")] = None,
    classifier_weight_decay: Annotated[
        str | None, Option(metavar="LIST", help="The classifier's own.")
    ] = None,
    dropout: Annotated[str | None, Option(metavar="LIST", help="On the features.")] = None,
    rho: Annotated[str | None, Option(metavar="LIST", help="Perturbation radius.")] = None,
    alpha: Annotated[
        str | None, Option(metavar="LIST", help="Weight of the perturbed loss. [default: 0.5]")
    ] = None,
    clamp: Annotated[
        bool, Option("--clamp", help="Pass perturbed features through a ReLU.")
    ] = False,
    options: Annotated[
        str, Option(metavar="NAME=VALUE,...", help="The algorithms' own, as in sam.radius=0.1.")
    ] = "",
    skip_unreadable: shared.SkipUnreadable = False,
    allow_truncated: Annotated[
        bool, Option("--allow-truncated", help="Read cut files as far as they go.")
    ] = False,
    pixel_range: shared.PixelRange = None,
    bands: shared.Bands = None,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Do only every Nth training, starting from I.")
    ] = None,
    checkpoint_seconds: Annotated[float, Option(help="Time between checkpoints.")] = 60,
    config: shared.Config = None,
    **flags: Any,
) -> None:
    """Train on all domains but one, and score on that one.

    Settings that are not given come from the recipe. A LIST takes several values with commas: names
    are compared, and numbers are selected among.
    """
    flags |= {name: value for name, value in locals().items() if name not in ("config", "flags")}
    from fsl_wfrm.dg.evaluate import evaluate_dg

    own = Shard.parse(shard).within_torchrun()
    with show_progress(lines=own != Shard.parse(shard)) as progress:
        flags["shard"] = str(own)
        run = evaluate_dg(**flags, progress=progress)
    if own.count > 1 and run.unfinished():
        logger.info("Shard %s is done. `fsl-wfrm report %s` shows what the others have.", own, out)
        return
    print(render(run, published=False))
    for sentence in run.unfinished():
        logger.warning(sentence)
    logger.info("The selected models are in %s.", out / "models")
