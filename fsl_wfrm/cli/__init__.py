"""The command line. Commands import the library as they run, which keeps `--help` quick.

A flag of one command is in that command's file, except that those which shape a model of `fit` are
in `fewshot/fitting/flags.py`. Shared flags are in `options.py`, those of commands that run a model
in `running.py`, and whole groups of them in `settings.py`, beside this package.
"""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from fsl_wfrm import __version__
from fsl_wfrm.cli import (
    convert,
    demo,
    dg,
    embed,
    episodes,
    evaluate,
    export,
    fit,
    info,
    invert,
    label,
    metatrain,
    predict,
    report,
    score,
    serve,
    suggest,
)
from fsl_wfrm.cli.terminal import say, show_messages
from fsl_wfrm.errors import DivergenceError, InputError

app = typer.Typer(
    name="fsl-wfrm",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    demo.demo,
    convert.convert,
    episodes.episodes,
    evaluate.evaluate,
    report.report,
    metatrain.metatrain,
    label.label,
    fit.fit,
    score.score,
    predict.predict,
    embed.embed,
    suggest.suggest,
    export.export,
    serve.serve,
    dg.dg,
    invert.invert,
    info.info,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"fsl-wfrm {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Few-shot fine-tuning of vision transformers with Worst-case Feature Risk Minimization."""


def main(arguments: list[str] | None = None) -> None:
    # A stream that was closed from the start is None.
    sys.stdout = sys.stdout or Path(os.devnull).open("w")  # noqa: SIM115
    sys.stderr = sys.stderr or Path(os.devnull).open("w", errors="replace")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # File names can hold anything.
    try:
        with show_messages(), _flushing():
            app(arguments, prog_name="fsl-wfrm")
    except BrokenPipeError:  # Its reader, such as `head`, has had enough.
        sys.exit(1)
    except (InputError, DivergenceError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message += ". What was finished is kept. Free some space, and run the command again."
        say(f"Error: {message}")
        sys.exit(2)


@contextmanager
def _flushing() -> Iterator[None]:
    """Fail to write the results here, and not as Python exits, where nothing can be caught."""
    try:
        yield
    finally:
        try:
            sys.stdout.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise
