"""evaluate and report."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsl_wfrm.cli import options
from fsl_wfrm.cli.terminal import show_progress
from fsl_wfrm.results import load_run
from fsl_wfrm.results.tables import FORMATS, render

logger = logging.getLogger(__name__)


def evaluate(
    stores: Annotated[list[Path], Argument(help="Stores made by `convert`.")],
    out: Annotated[Path, Option(help="The run folder. Scores already in it are kept.")],
    method: Annotated[
        str, Option(help="Methods to compare, separated by commas.")
    ] = "protonet,ett,fgsm-f,wfrm",
    episodes: options.Episodes = 600,
    split: options.Split = "test",
    way: options.Way = None,
    shot: options.Shot = None,
    query: options.Query = None,
    flat: options.Flat = False,
    seed: options.Seed = 0,
    backbone: options.Backbone = "dinov2-small",
    image_size: options.ImageSize = 224,
    steps: options.Steps = None,
    lr: options.Rate = None,
    rho: options.Rho = None,
    alpha: options.Alpha = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    max_memory: options.MaxMemory = None,
    config: options.Config = None,
) -> None:
    """Score methods on the same episodes, and print accuracies with 95% intervals."""
    from fsl_wfrm.fewshot.evaluate import evaluate

    with show_progress() as progress:
        run = evaluate(
            stores,
            method,
            episodes,
            out,
            split=split,
            way=way,
            shot=shot,
            query=query,
            flat=flat,
            seed=seed,
            backbone=backbone,
            image_size=image_size,
            steps=steps,
            lr=lr,
            rho=rho,
            alpha=alpha,
            device=device,
            precision=precision,
            max_memory=max_memory,
            progress=progress,
        )
    print(render(run))


def report(
    runs: Annotated[list[Path], Argument(help="Run folders made under the same settings.")],
    baseline: Annotated[
        str | None, Option(help="Add each method's paired gain over this one.")
    ] = None,
    style: Annotated[str, Option("--format", help=f"{', '.join(FORMATS)}.")] = "table",
) -> None:
    """Tabulate runs, finished or not."""
    run = load_run(*runs)
    print(render(run, style, baseline))
    for sentence in run.unfinished():
        logger.warning(sentence)
