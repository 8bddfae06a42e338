"""Single flags that several commands share. Groups of them are in `settings.py`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fsl_wfrm.cli.config import apply_config
from fsl_wfrm.cli.expand import option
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
METHODS = (
    "protonet, protonet-euclidean, instant, ett, fgsm-f, wfrm, wfrm-plus, dipa, ln-tune, lora, "
    "linear-probe, pmf, full, url, tsa, deta, zero-shot, instant+names, tip-adapter, gda. Add a "
    "perturbation as in lora+wfrm, or a setting as in fgsm-f@rho=0.51."
)
_STEPS = "Fine-tuning steps.{} [default: the method's; 40 for wfrm]"
_RATE = "Learning rate.{} [default: the method's; 0.001 for wfrm]"
_RHO = "Perturbation radius.{} [default: 10; fgsm-f 0.01; wfrm-plus 0.7 of the features' spread]"
_ALPHA = "Weight of the perturbed loss.{} [default: 0.5]"
Steps = Annotated[int | None, Option(help=_STEPS.format(""))]

_SWEEP = " A list with commas is swept."
_PAPER = " `paper` gives eTT's family the paper's rate for each dataset."
StepList = Annotated[str | None, Option(metavar="N,...", help=_STEPS.format(_SWEEP))]
RateList = Annotated[str | None, Option(metavar="X,...", help=_RATE.format(_SWEEP + _PAPER))]
RhoList = Annotated[str | None, Option(metavar="X,...", help=_RHO.format(_SWEEP))]
AlphaList = Annotated[str | None, Option(metavar="X,...", help=_ALPHA.format(_SWEEP))]

Device = Annotated[str, option(Hardware, "device")]
SkipUnreadable = Annotated[
    bool, Option("--skip-unreadable", help="Go on without the images that cannot be read.")
]
PixelRange = Annotated[
    str | None,
    Option(metavar="BLACK,WHITE", help="Such as 0,1023 for ten bits. [default: the file's depth]"),
]
Columns = Annotated[
    str | None,
    Option(
        metavar="PATH,LABEL",
        help="A list's columns of paths and labels, by name or by number from 1.",
    ),
]
Bands = Annotated[
    str | None,
    Option(metavar="N,...", help="The bands to use as grey, or as red, green and blue: 4,3,2."),
]

ModelPath = Annotated[Path, Argument(help="A model file made by `fit` or `dg`.")]
MovedBackbone = Annotated[
    str | None, Option(help="Where the model's backbone is, if it has moved. Others are refused.")
]
