"""Single flags that several commands share. Groups of them are in `settings.py`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fsl_wfrm.cli.config import apply_config
from fsl_wfrm.cli.expand import option
from fsl_wfrm.fewshot.fitting.flags import FitSettings
from fsl_wfrm.settings import Hardware, Pretrained, Sampling

Config = Annotated[
    Path | None,
    Option(
        metavar="FILE.toml",
        is_eager=True,
        callback=apply_config,
        help="Read flags from a file. Those on the command line override it.",
    ),
]

Episodes = Annotated[int | None, Option(help="Episodes per dataset. [default: 600; all-way 3]")]
Paper = Annotated[bool, Option(help="The paper's backbone, pixels, image sampling and rates.")]
Seed = Annotated[int, option(Sampling, "seed")]
Backbone = Annotated[str, option(Pretrained, "backbone")]
Steps = Annotated[int | None, option(FitSettings, "steps")]
Device = Annotated[str, option(Hardware, "device")]
SkipUnreadable = Annotated[
    bool, Option("--skip-unreadable", help="Go on without the images that cannot be read.")
]
PixelRange = Annotated[str | None, option(FitSettings, "pixel_range")]
Bands = Annotated[str | None, option(FitSettings, "bands")]
Columns = Annotated[
    str | None,
    Option(
        metavar="PATH,LABEL",
        help="A list's columns of paths and labels, by name or by number from 1.",
    ),
]

MovedBackbone = Annotated[
    str | None, Option(help="Where the model's backbone is, if it has moved. Others are refused.")
]
