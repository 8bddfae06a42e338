"""convert and episodes."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsl_wfrm.cli import options
from fsl_wfrm.cli.terminal import show_progress


def convert(
    source: Annotated[
        Path,
        Argument(help="Meta-Dataset's records or raw data, class folders, a zip, or a CSV list."),
    ],
    out: Annotated[Path, Argument(help="The store to write, or a folder for several.")],
    dataset: Annotated[
        str | None,
        Option(help="A name such as omniglot, or `folders`. [default: recognised from the layout]"),
    ] = None,
    specs: Annotated[
        Path | None, Option(help="A clone of Meta-Dataset. [default: download its specs once]")
    ] = None,
    name: Annotated[
        str | None, Option(help="The name in reports. [default: the dataset's, or OUT's stem]")
    ] = None,
    split: Annotated[str | None, Option(help="Convert only train, val or test.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace OUT if it exists.")] = False,
    allow_partial: Annotated[
        bool, Option("--allow-partial", help="Accept an incomplete copy, and mark it so.")
    ] = False,
    skip_unreadable: options.SkipUnreadable = False,
) -> None:
    """Turn a dataset into an HDF5 store."""
    from fsl_wfrm.episodes.convert import convert

    with show_progress() as progress:
        convert(
            source,
            out,
            dataset=dataset,
            specs=specs,
            name=name,
            split=split,
            overwrite=overwrite,
            allow_partial=allow_partial,
            skip_unreadable=skip_unreadable,
            progress=progress,
        )


def episodes(
    store: Annotated[Path, Argument(help="A store made by `convert`.")],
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
    seed: options.Seed = 0,
    config: options.Config = None,
) -> None:
    """Print the episodes that `evaluate` would draw, one JSON object a line."""
    from fsl_wfrm.episodes import Sampler, Store
    from fsl_wfrm.episodes.sampling import default_image_sampling

    with Store(store) as opened:
        sampler = Sampler(
            opened,
            split=split,
            protocol=protocol,
            way=way,
            shot=shot,
            query=query,
            flat=flat,
            image_sampling=image_sampling or default_image_sampling(paper, disjoint),
            disjoint=disjoint,
            seed=seed,
        )
    for index in range(sampler.count(episodes)):
        print(json.dumps(asdict(sampler.episode(index))))
