"""demo."""

import logging
import secrets
import tempfile
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fsl_wfrm.cli import options, running
from fsl_wfrm.cli.expand import takes
from fsl_wfrm.cli.terminal import show_progress
from fsl_wfrm.report.render import render
from fsl_wfrm.settings import BACKBONE, Hardware

logger = logging.getLogger(__name__)

_METHODS = ("protonet", "instant", "wfrm-plus")


@takes(Hardware, without=("compile", "max_memory"))
def demo(
    out: Annotated[
        Path | None, Option(help="Keep the run in this folder. [default: keep only the report]")
    ] = None,
    html: Annotated[
        Path | None,
        Option(
            metavar="FILE.html",
            help="The report to write. [default: demo.html in --out, or a temporary file]",
        ),
    ] = None,
    episodes: options.Episodes = 4,
    seed: options.Seed = 0,
    backbone: options.Backbone = BACKBONE,
    image_size: Annotated[int, Option(help="Pixels a side.")] = 56,
    steps: options.Steps = None,
    **flags: Any,
) -> None:
    """Compare three methods on handwritten digits, in a table and an HTML report."""
    from fsl_wfrm.fewshot.digits import convert_digits
    from fsl_wfrm.fewshot.evaluation.evaluate import evaluate
    from fsl_wfrm.report.page import write_page

    if html is None:
        temporary = Path(tempfile.gettempdir(), f"fsl-wfrm-demo-{secrets.token_hex(4)}.html")
        html = temporary if out is None else out / "demo.html"
    running.require_output("--html", html, (".html", ".htm"), [])

    logger.info("5-way 4-shot episodes of the handwritten digits that come with scikit-learn.")
    logger.info("protonet and instant leave the backbone frozen, and wfrm-plus fine-tunes it.")
    with tempfile.TemporaryDirectory() as scratch, show_progress() as progress:
        store = Path(scratch) / "digits.h5"
        convert_digits(store)
        run = evaluate(
            store,
            methods=_METHODS,
            episodes=episodes,
            out=out,
            way=5,
            shot=4,
            query=15,
            seed=seed,
            backbone=backbone,
            image_size=image_size,
            steps=steps,
            progress=progress,
            **flags,
        )
    print(render(run, baseline="protonet"), flush=True)
    logger.info("So few episodes only show that it works. `fsl-wfrm evaluate` measures.")
    write_page(html, render(run, "html", "protonet"))
    logger.info("Open the report, which has plots, in a browser: %s", html.absolute())
