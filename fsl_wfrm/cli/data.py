"""convert and episodes."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsl_wfrm.cli import options
from fsl_wfrm.cli.terminal import show_progress
from fsl_wfrm.errors import require_integer

logger = logging.getLogger(__name__)


def convert(
    source: Annotated[
        Path,
        Argument(help="Class folders or Omniglot, zipped or not, or a CSV of paths and labels."),
    ],
    out: Annotated[Path, Argument(help="The store to write, such as data/omniglot.h5.")],
    dataset: Annotated[
        str | None, Option(help="omniglot. [default: recognised from the layout]")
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
    from fsl_wfrm.episodes import Store
    from fsl_wfrm.episodes.convert import convert

    with show_progress() as progress:
        convert(
            source,
            out,
            dataset=dataset,
            name=name,
            split=split,
            overwrite=overwrite,
            allow_partial=allow_partial,
            skip_unreadable=skip_unreadable,
            progress=progress,
        )
    with Store(out) as store:
        classes = len(store.spec.classes)
        logger.info(
            'Wrote "%s" to %s: %d classes, %d images.', store.name, out, classes, len(store)
        )


def episodes(
    store: Annotated[Path, Argument(help="A store made by `convert`.")],
    episodes: options.Episodes = 600,
    split: options.Split = "test",
    way: options.Way = None,
    shot: options.Shot = None,
    query: options.Query = None,
    flat: options.Flat = False,
    seed: options.Seed = 0,
    config: options.Config = None,
) -> None:
    """Print the episodes that `evaluate` would draw, one JSON object a line."""
    from fsl_wfrm.episodes import Sampler, Store

    require_integer("--episodes", episodes, 1)
    with Store(store) as opened:
        sampler = Sampler(
            opened, split=split, way=way, shot=shot, query=query, flat=flat, seed=seed
        )
    for index in range(episodes):
        print(json.dumps(asdict(sampler.episode(index))))
