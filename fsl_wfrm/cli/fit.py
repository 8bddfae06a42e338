"""fit."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from fsl_wfrm.cli import options
from fsl_wfrm.cli.expand import takes
from fsl_wfrm.cli.terminal import show_progress
from fsl_wfrm.errors import require_choice
from fsl_wfrm.fewshot.fitting.flags import FitSettings
from fsl_wfrm.report.tables import aligned, printable
from fsl_wfrm.runtime.atomic import require_writable, taking_turns
from fsl_wfrm.settings import gather

if TYPE_CHECKING:
    from fsl_wfrm.fewshot.fitting.fitter import Start
    from fsl_wfrm.model.model import Model

logger = logging.getLogger(__name__)


@takes(FitSettings)
def fit(
    context: Context,
    support: Annotated[
        Path, Argument(help="Class folders, a zip of them, or a CSV or TSV of paths and labels.")
    ],
    out: Annotated[Path, Option(help="The model file to write, such as birds.safetensors.")],
    style: Annotated[str, Option("--format", help="text or json.")] = "text",
    update: Annotated[
        Path | None,
        Option(metavar="MODEL", help="Add the images to this model's own, and keep its flags."),
    ] = None,
    recalibrate: Annotated[
        bool, Option("--recalibrate", help="Let an update replace a calibration from `score`.")
    ] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace --out even if images that it kept are then lost.")
    ] = False,
    embed_backbone: Annotated[
        bool, Option("--embed-backbone", help="Put the backbone in the file, for offline use.")
    ] = False,
    columns: options.Columns = None,
    skip_unreadable: options.SkipUnreadable = False,
    config: options.Config = None,
    **flags: Any,
) -> None:
    """Learn a classifier from a few images of each class."""
    require_choice("format", style, ("text", "json"))
    require_writable(out, inputs=[support, flags["backbone"], config], kind="a model")
    from fsl_wfrm.fewshot.fitting.fitter import Fitter
    from fsl_wfrm.fewshot.fitting.updating import require_nothing_lost, stored_flags
    from fsl_wfrm.model.file import ModelFile, save_model

    try:
        with taking_turns(out):
            if update is None:
                fitter = Fitter(gather(FitSettings, flags))
            else:
                given, file = _given(context, flags), ModelFile.read(update)
                earlier = file.model(given.get("backbone"))
                stored = {} if earlier.is_from_dg else stored_flags(earlier)
                settings = gather(FitSettings, flags | stored | given)
                fitter = Fitter.updating(earlier, settings, recalibrate=recalibrate)
                embed_backbone |= file.has_backbone

            with show_progress() as fitter.progress:
                images = fitter.read(
                    *fitter.find(support, columns), skip_unreadable=skip_unreadable
                )
                require_writable(out, inputs=images.names)
                if not overwrite:
                    require_nothing_lost(out, images.digests())
                start = fitter.start(images)
            if style == "text":
                print(_describe_support(start), flush=True)
            with show_progress() as fitter.progress:
                model, reason = fitter.finish(start)
            save_model(model, out, embed_backbone=embed_backbone)
    except KeyboardInterrupt:
        if update is not None:
            logger.warning("The update was interrupted. %s is as it was.", update)
        raise

    if style == "json":
        _print_json(start, model, reason)
    else:
        print(_describe_model(start, model, reason))
    logger.info("Wrote %s.", out)


def _given(context: Context, flags: dict[str, Any]) -> dict[str, Any]:
    sources = {name: context.get_parameter_source(name) for name in flags}
    return {name: flags[name] for name, own in sources.items() if own and own.name != "DEFAULT"}


def _describe_support(start: "Start") -> str:
    support = start.support
    counts = zip(map(str, support.classes), map(str, support.counts()), strict=True)
    lines = [aligned([("Class", "Images"), *counts], left=1), ""]
    return "\n".join([*lines, *map(printable, start.warnings()), support.describe_groups()])


def _describe_model(start: "Start", model: "Model", reason: str | None) -> str:
    from fsl_wfrm.model.estimate import WEAK_REJECTION, Estimate

    method, frozen = model.training["method"], start.instant.held_out
    lines = [f"Method: {method}" + (f", because {reason}." if reason else "")]
    if estimate := Estimate.stored(model.training):
        lines.append(f"Held-out accuracy: {estimate}")
        if rest := len(start.support.labels) - estimate.images:
            lines.append(f"  It leaves out {rest} exact copies, or images of a class's only group.")
    elif frozen:
        lines.append(f"Held-out accuracy: unknown. --validate measures {method}'s.")
    else:
        lines.append("Held-out accuracy: unknown, because no class has two groups.")
    if frozen and method != start.instant.name:
        lines.append(f"  That of {start.instant.name}, for comparison: {frozen.estimate()}")
    if not model.is_calibrated:
        remedy = "--calibrate" if frozen else "images of two or more objects in a class"
        lines.append(f"The model is not calibrated, so it cannot --reject. That needs {remedy}.")
    elif model.training["rejection_is_weak"]:
        lines.append(WEAK_REJECTION)
    return "\n".join(lines)


def _print_json(start: "Start", model: "Model", reason: str | None) -> None:
    for warning in start.warnings():
        logger.warning(warning)
    suspects = [
        {"path": suspect.path, "label": suspect.label, "looks_like": suspect.looks_like}
        for suspect in start.suspects
    ]
    found = {key: model.training[key] for key in ("method", "held_out", "rejection_is_weak")}
    found |= {"reason": reason, "calibrated": model.is_calibrated, "suspects": suspects}
    print(json.dumps(found))
