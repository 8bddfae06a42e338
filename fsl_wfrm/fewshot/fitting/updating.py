"""Teaching a model more, by fitting again on the images that it kept and on new ones."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any

from fsl_wfrm.errors import InputError, quoted
from fsl_wfrm.fewshot.fitting.support import SupportSet
from fsl_wfrm.images.decoding import UnreadableImage
from fsl_wfrm.images.labelled import Label
from fsl_wfrm.images.likeness import image_digest
from fsl_wfrm.images.options import Decoding
from fsl_wfrm.images.pixels import Decoded, read_pixels
from fsl_wfrm.model.model import KeptImages, Model

logger = logging.getLogger(__name__)


def keep(support: SupportSet, flags: dict[str, Any]) -> KeptImages:
    # Enough of a path to find the image again, and not where its owner keeps things.
    names = tuple("/".join(PurePath(name).parts[-2:]) for name in support.names)
    return KeptImages(support.pixels, support.labels, names, flags)


def require_kept(model: Model) -> KeptImages:
    if model.is_from_dg:
        raise InputError("A model of `dg` cannot be updated. Run `dg` again, on all the images.")
    if model.kept is None:
        raise InputError(
            "Updating needs the model's support images, and it has not kept them. Fit it again on "
            "all the images, with --keep-images, so that it can be updated from then on."
        )
    return model.kept


def require_same_pixels(model: Model, image_size: int, decoding: Decoding) -> None:
    if (image_size, decoding.stated()) != (model.image_size, model.decoding.stated()):
        raise InputError(
            "An update cannot change --image-size, --pixel-range or --bands, since the kept images "
            "have been through them. Leave them as they were, or fit again on all the images."
        )


def stored_flags(model: Model) -> dict[str, Any]:
    """The flags of `fit` that made this model, as far as it has them."""
    method = model.training["method"]  # instant is calibrated without the flag.
    flags = {"method": method, "calibrate": model.calibration is not None and method != "instant"}
    flags |= {"image_size": model.image_size, "keep_images": model.kept is not None}
    flags |= {"pixel_range": model.decoding.pixel_range, "bands": model.decoding.bands}
    return {**flags, **model.training["settings"], **(model.kept.flags if model.kept else {})}


def updated_support(
    model: Model, images: Iterable[Any], labels: Sequence[Label], *, skip_unreadable: bool = False
) -> SupportSet:
    """The kept images and the new ones. An image that comes again has only its new label."""
    kept = require_kept(model)
    new = list(read_pixels(images, model.image_size, model.decoding))
    if not new:
        raise InputError("Give at least one image.")
    again: dict[str, set[Label]] = {}
    new_labels = _like(model.classes, labels)
    for (_, pixels), label in zip(new, new_labels, strict=True):
        if not isinstance(pixels, UnreadableImage):
            again.setdefault(image_digest(pixels), set()).add(label)

    old, old_labels, corrected = [], [], 0
    for name, pixels, index in zip(
        kept.names, kept.pixels.numpy(), kept.labels.tolist(), strict=True
    ):
        if (given := again.get(image_digest(pixels))) is None:
            old.append(Decoded(name, pixels))
            old_labels.append(model.classes[index])
        elif model.classes[index] not in given:
            corrected += 1
    support = SupportSet.of(
        old + new,
        old_labels + new_labels,
        model.image_size,
        decoding=model.decoding,
        skip_unreadable=skip_unreadable,
    )
    added = len(support.labels) - len(kept.labels)
    logger.info("Updating with %d more image(s) and %d corrected label(s).", added, corrected)
    if fresh := [label for label in support.classes if label not in model.classes]:
        logger.info("New class(es): %s.", quoted(fresh))
    if gone := [label for label in model.classes if label not in support.classes]:
        logger.warning("No image is left in %s, which the model will not have.", quoted(gone))
    return support


def _like(classes: Sequence[Label], labels: Sequence[Label]) -> list[Label]:
    """Labels of the classes' own type. A folder's name is text, even if it stands for a number."""
    if isinstance(classes[0], str):
        return [str(label) for label in labels]
    known = {str(label): label for label in classes}
    try:
        return [known[str(label)] if str(label) in known else int(label) for label in labels]
    except ValueError as error:
        raise InputError(
            f"The model's classes are numbers, such as {classes[0]}, so new labels must be too."
        ) from error
