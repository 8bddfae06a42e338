"""convert."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsl_wfrm.cli import options
from fsl_wfrm.cli.terminal import show_progress


def convert(
    source: Annotated[
        Path,
        Argument(help="A benchmark as downloaded, class folders, a zip, or a CSV list."),
    ],
    out: Annotated[Path, Argument(help="The store to write, or a folder for several.")],
    dataset: Annotated[
        str | None,
        Option(help="A name such as omniglot or cifar_fs, or `folders`. [default: recognised]"),
    ] = None,
    specs: Annotated[
        Path | None, Option(help="A clone of Meta-Dataset. [default: download its specs once]")
    ] = None,
    name: Annotated[
        str | None, Option(help="The name in reports. [default: Meta-Dataset's, or OUT's stem]")
    ] = None,
    split: Annotated[str | None, Option(help="Convert only train, val or test.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace OUT if it is a store.")] = False,
    allow_partial: Annotated[
        bool, Option("--allow-partial", help="Accept an incomplete Meta-Dataset source.")
    ] = False,
    skip_unreadable: options.SkipUnreadable = False,
    pixel_range: options.PixelRange = None,
    bands: options.Bands = None,
    columns: options.Columns = None,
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
            pixel_range=pixel_range,
            bands=bands,
            columns=columns,
            progress=progress,
        )
