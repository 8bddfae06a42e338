"""report."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsl_wfrm.report.comparing import blocks_of, load_side_by_side
from fsl_wfrm.report.render import FORMATS, render
from fsl_wfrm.results.statistics import STUDENT

logger = logging.getLogger(__name__)


def report(
    runs: Annotated[
        list[Path],
        Argument(help="Run folders. Those that differ in way, shot or backbone go side by side."),
    ],
    baseline: Annotated[
        str | None, Option(help="Add each method's paired gain over this one.")
    ] = None,
    style: Annotated[
        str, Option("--format", help=f"{', '.join(FORMATS)}. Each is printed.")
    ] = "table",
    interval: Annotated[
        str, Option(help="student, or meta-dataset for the leaderboard's interval and ranks.")
    ] = STUDENT,
    seconds: Annotated[
        bool, Option("--seconds", help="Add the median time of an episode, if on one machine.")
    ] = False,
    overall: Annotated[
        bool | None,
        Option(help="Add the mean and the average rank. [default: yes, but not in json or csv]"),
    ] = None,
    published: Annotated[
        bool | None,
        Option(help="Add the published figures. [default: yes, but not in json or csv]"),
    ] = None,
    projection: Annotated[
        str | None,
        Option(help="pca or tsne: how the HTML page draws features. [default: tsne; pca for dg]"),
    ] = None,
) -> None:
    """Tabulate runs, finished or not."""
    loaded = load_side_by_side(runs)
    text = render(
        loaded,
        style,
        baseline,
        interval=interval,
        overall=overall,
        published=published,
        seconds=seconds,
        projection=projection,
    )
    print(text)
    for block in blocks_of(loaded):
        for sentence in block.unfinished():
            logger.warning(sentence)
