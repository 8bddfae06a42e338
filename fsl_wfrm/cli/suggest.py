"""suggest."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fsl_wfrm.cli import options, running
from fsl_wfrm.cli.terminal import show_progress
from fsl_wfrm.errors import InputError, require_choice, require_integer
from fsl_wfrm.runtime.atomic import is_of_kind
from fsl_wfrm.settings import BACKBONE, BACKBONES

if TYPE_CHECKING:
    from fsl_wfrm.images.folders import File
    from fsl_wfrm.model.model import Model
    from fsl_wfrm.model.predict import Prediction

logger = logging.getLogger(__name__)

_MODEL_SUFFIXES = (".safetensors", ".onnx")


def suggest(
    paths: Annotated[
        list[Path],
        Argument(
            metavar="[MODEL] UNLABELLED...",
            help="A model file, if you have one, and then image files, folders or zip archives.",
        ),
    ],
    count: Annotated[int, Option(help="How many images to suggest.")] = 20,
    style: running.Style = "table",
    html: Annotated[
        Path | None, Option(metavar="FILE.html", help="Also write a page of their thumbnails.")
    ] = None,
    sort_into: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Also copy them there, each to the folder of its guess."),
    ] = None,
    skip_unreadable: options.SkipUnreadable = False,
    backbone: Annotated[
        str | None,
        Option(help=f"{BACKBONES} With a model, where its own has moved. [default: {BACKBONE}]"),
    ] = None,
    image_size: Annotated[
        int | None, Option(help="Pixels a side, without a model. [default: as in fit]")
    ] = None,
    pixel_range: options.PixelRange = None,
    bands: options.Bands = None,
    device: options.Device = "auto",
    precision: running.Precision = "fp32",
) -> None:
    """Choose the images that are most worth labelling, with a model or before you have one."""
    require_choice("format", style, running.FORMATS)
    require_integer("--count", count, 1)
    model_path, images = (paths[0], paths[1:]) if _is_model(paths[0]) else (None, paths)
    if not images:
        raise InputError(f"Give the unlabelled images after the model, {model_path}.")
    if html is not None:
        running.require_output("--html", html, (".html", ".htm"), paths)
    from fsl_wfrm.inspection import sorting
    from fsl_wfrm.inspection.listing import list_predictions

    if sort_into is not None:
        sorting.require_sortable(sort_into, images)
    files = list(running.files_of(images))
    if model_path is None:
        model = _blank(files, backbone or BACKBONE, image_size, pixel_range, bands)
    else:
        model = _stored(model_path, backbone, image_size, pixel_range, bands)
    from fsl_wfrm.fewshot.labelling.suggest import Suggester
    from fsl_wfrm.images.decoding import UnreadableImage
    from fsl_wfrm.images.labelled import report_unreadable
    from fsl_wfrm.runtime.devices import PRECISIONS, choose_device, choose_precision

    hardware = choose_device(device)
    suggester = Suggester(model, hardware, PRECISIONS[choose_precision(precision, hardware)])
    unreadable: list[UnreadableImage] = []
    with show_progress() as progress:
        chosen = suggester.choose(files, count, unreadable.append, progress)
    for line in list_predictions(chosen, model.classes, style, top_k=1):
        print(line)
    if len(chosen) < count:
        logger.info("Only %d image(s) are neither copies nor in the support set.", len(chosen))
    if html is not None:
        _write_page(html, chosen, model)
    if sort_into is not None:
        with sorting.sorting(sort_into, model.classes, files) as sorter:
            for row in chosen:
                sorter.add(files[row.position], row.choice() if model.classes else None)
        logger.info("Copied them to %s. Move each into its class's folder.", sort_into)
    report_unreadable(unreadable, skip=skip_unreadable)
    if len(unreadable) == len(files):
        raise InputError("None of the images can be read.")


def _is_model(path: Path) -> bool:
    is_named_so = path.suffix.lower() in _MODEL_SUFFIXES and not path.is_dir()
    return is_named_so or (path.is_file() and is_of_kind(path, "a model"))


def _blank(
    files: list["File"], backbone: str, size: int | None, pixel_range: str | None, bands: str | None
) -> "Model":
    from fsl_wfrm.fewshot.labelling.suggest import blank_model
    from fsl_wfrm.images.options import Decoding

    return blank_model(files, backbone, size, Decoding.of(pixel_range, bands))


def _stored(
    path: Path, backbone: str | None, size: int | None, pixel_range: str | None, bands: str | None
) -> "Model":
    from fsl_wfrm.model.file import ModelFile

    if path.is_file() and is_of_kind(path, "an ONNX model"):
        raise InputError("suggest needs the model file, and not its ONNX export. Give that.")
    for flag, value in (("--image-size", size), ("--pixel-range", pixel_range), ("--bands", bands)):
        if value is not None:
            raise InputError(f"A model reads images as it was fitted to. Leave out {flag}.")
    model = ModelFile.read(path).model(backbone)
    model.require_classes()
    return model


def _write_page(path: Path, chosen: list["Prediction"], model: "Model") -> None:
    from fsl_wfrm.images.decoding import UnreadableImage
    from fsl_wfrm.images.pixels import read_pixels
    from fsl_wfrm.inspection.pages import write_gallery

    again = read_pixels((row.file for row in chosen), model.image_size, model.decoding)
    rows = (
        replace(row, pixels=pixels)
        for row, (_, pixels) in zip(chosen, again, strict=True)
        if not isinstance(pixels, UnreadableImage)
    )
    sentence = f"The {len(chosen):,} images that are most worth labelling, the most useful first."
    write_gallery(path, "Images to label", sentence, rows, model.classes)
    logger.info("Wrote %s.", path)
