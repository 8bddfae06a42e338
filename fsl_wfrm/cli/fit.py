"""fit."""

import logging
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from fsl_wfrm.cli import options
from fsl_wfrm.cli.terminal import show_progress
from fsl_wfrm.report.tables import aligned, printable
from fsl_wfrm.runtime.atomic import require_writable

if TYPE_CHECKING:
    from fsl_wfrm.fewshot.fitting.fitter import FitSettings, Fitter
    from fsl_wfrm.fewshot.fitting.support import SupportSet
    from fsl_wfrm.model.file import ModelFile

logger = logging.getLogger(__name__)


def fit(
    context: Context,
    support: Annotated[
        Path, Argument(help="Class folders, a zip of them, or a CSV or TSV of paths and labels.")
    ],
    out: Annotated[Path, Option(help="The model file to write, such as birds.safetensors.")],
    method: Annotated[
        str, Option(help=f"auto, which is instant or wfrm-plus, or one of: {options.METHODS}")
    ] = "auto",
    validate: Annotated[
        bool, Option("--validate", help="Cross-validate the method too, at five times the cost.")
    ] = False,
    calibrate: Annotated[
        bool,
        Option("--calibrate", help="Calibrate by cross-validation. instant needs none."),
    ] = False,
    keep_images: Annotated[
        bool, Option("--keep-images", help="Put the support images in the file, for --update.")
    ] = False,
    update: Annotated[
        Path | None,
        Option(metavar="MODEL", help="Add the images to this model's own, and keep its flags."),
    ] = None,
    embed_backbone: Annotated[
        bool, Option("--embed-backbone", help="Put the backbone in the file, for offline use.")
    ] = False,
    skip_unreadable: options.SkipUnreadable = False,
    pixel_range: options.PixelRange = None,
    bands: options.Bands = None,
    seed: options.Seed = 0,
    backbone: options.Backbone = "dinov2-small",
    image_size: options.ImageSize = 224,
    steps: options.Steps = None,
    lr: options.Rate = None,
    rho: options.Rho = None,
    alpha: options.Alpha = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    compile: options.Compile = "auto",
    max_memory: options.MaxMemory = None,
    config: options.Config = None,
) -> None:
    """Learn a classifier from a few images of each class."""
    require_writable(out, inputs=[support, backbone, config])
    from fsl_wfrm.fewshot.fitting.fitter import Fitter
    from fsl_wfrm.fewshot.fitting.support import SupportSet
    from fsl_wfrm.images.options import Decoding
    from fsl_wfrm.model.file import ModelFile, require_replaceable, save_model

    reject = None
    try:
        with show_progress() as progress:
            if update is None:
                settings, decoding = _settings(context.params), Decoding.of(pixel_range, bands)
                images = SupportSet.read(
                    support,
                    image_size,
                    decoding=decoding,
                    skip_unreadable=skip_unreadable,
                    progress=progress,
                )
            else:
                file = ModelFile.read(update)
                images, settings = _updating(file, support, context)
                embed_backbone |= file.has_backbone
                if reject := file.description["training"].get("reject"):  # From Python's `save`.
                    settings = replace(settings, calibrate=True)
            require_writable(out, inputs=images.names)
            require_replaceable(out)
            fitter = Fitter(images, settings, progress)
        print(_describe(fitter, validate), flush=True)

        with show_progress() as fitter.progress:
            model = fitter.fit()
        if reject:
            model = replace(model, training=model.training | {"reject": reject})
        save_model(model, out, embed_backbone=embed_backbone)
    except KeyboardInterrupt:
        if update is not None:
            logger.warning("The update was interrupted. %s is as it was.", update)
        raise
    logger.info("Wrote %s.", out)
    if model.calibration is None and (update is not None or fitter.reason or fitter.is_reviewed):
        logger.info("It is not calibrated. That needs --calibrate and two or more images a class.")
    if (validate or settings.calibrate) and not fitter.is_reviewed:
        with show_progress() as fitter.progress:
            estimate = fitter.validate()
        print(f"Held-out accuracy of {fitter.method_name}: {estimate or 'unknown'}")


def _settings(flags: dict[str, Any]) -> "FitSettings":
    from fsl_wfrm.fewshot.fitting.fitter import FitSettings

    return FitSettings(**{field.name: flags[field.name] for field in fields(FitSettings)})


def _updating(
    file: "ModelFile", more: Path, context: Context
) -> tuple["SupportSet", "FitSettings"]:
    """The old images and the new, and the stored flags under those that are given."""
    from fsl_wfrm.fewshot.fitting import updating
    from fsl_wfrm.images.datasets import read_labelled
    from fsl_wfrm.images.options import Decoding

    given = {
        name: value
        for name, value in context.params.items()
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT"
    }
    model = file.model(given.get("backbone"))
    updating.require_kept(model)
    flags = context.params | updating.stored_flags(model) | given
    flags["backbone"] = model.backbone
    decoding = Decoding.of(flags["pixel_range"], flags["bands"])
    updating.require_same_pixels(model, flags["image_size"], decoding)
    settings, skip = _settings(flags), flags["skip_unreadable"]
    images = updating.updated_support(
        model, *read_labelled(more, model.classes), skip_unreadable=skip
    )
    return images, settings


def _describe(fitter: "Fitter", validate: bool) -> str:
    from fsl_wfrm.fewshot.fitting.auto import tuning_time

    review = fitter.review
    counts = [(str(name), str(count)) for name, count in review.counts.items()]
    lines = [aligned([("Class", "Images"), *counts], left=1), ""]
    lines += map(printable, review.warnings())

    estimate = review.frozen or "unknown, because no class has two different images"
    lines.append(f"Held-out accuracy of the frozen model: {estimate}")
    if review.frozen and (rest := sum(review.counts.values()) - review.frozen.total):
        lines.append(f"  It leaves out {rest} image(s) that are copies, or alone in their class.")
    if review.frozen and not fitter.is_reviewed:
        lines.append(f"  That is instant's accuracy. --validate measures {fitter.method_name}'s.")
    elif review.frozen:
        lines.append("  That is the accuracy of instant, the model that is saved.")

    reason = f", because {fitter.reason}" if fitter.reason else ""
    lines.append(f"Method: {fitter.method_name}{reason}")
    if fitter.reason and fitter.is_reviewed:
        lines.append("  The held-out check has fitted it, so no training is left.")
    elif fitter.reason:
        # Five folds each have four fifths of the work.
        fits = 5 if validate or fitter.settings.calibrate else 1
        lines.append(
            f"  It will take {tuning_time(fitter.method, fits * fitter.encoding_seconds)}."
        )
    return "\n".join(lines)
