"""Teaching a model more, by fitting again on the images that it kept and on new ones."""

import logging
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePath
from typing import Any

from fsl_wfrm.errors import InputError, quoted
from fsl_wfrm.fewshot.fitting.support import SupportSet
from fsl_wfrm.images.decoding import UnreadableImage
from fsl_wfrm.images.labelled import Label
from fsl_wfrm.images.likeness import image_digest
from fsl_wfrm.images.names import one_spelling
from fsl_wfrm.images.options import Decoding
from fsl_wfrm.images.pixels import Decoded, read_pixels
from fsl_wfrm.model.file import ModelFile
from fsl_wfrm.model.model import KeptImages, Model
from fsl_wfrm.runtime.atomic import is_of_kind

logger = logging.getLogger(__name__)


def keep(support: SupportSet, flags: dict[str, Any]) -> KeptImages:
    # Enough of a path to find the image again, and not where its owner keeps things.
    names = []
    for path, index in zip(map(PurePath, support.names), support.labels.tolist(), strict=True):
        is_in_class_folder = path.parent.name == str(support.classes[index])
        names.append(f"{path.parent.name}/{path.name}" if is_in_class_folder else path.name)
    return KeptImages(support.pixels, support.labels, tuple(names), flags, support.given_groups)


def require_updatable(model: Model, *, recalibrate: bool) -> None:
    if model.is_from_dg:
        raise InputError("A model of `dg` cannot be updated. Run `dg` again, on all the images.")
    if model.kept is None:
        raise InputError(
            "Updating needs the model's support images, and it has not kept them. Fit it again on "
            "all the images, with --keep-images, so that it can be updated from then on."
        )
    if (count := model.training.get("calibrated_on")) and not recalibrate:
        raise InputError(
            f"The model was calibrated on {count} other images, and an update would replace that "
            "calibration with one from its own. Add --recalibrate to allow that, and then repeat "
            "`score --calibrate-into`."
        )


def require_text_tower(model: Model) -> None:
    if "wording" in model.training and model.backbone.text_tower is None:
        raise InputError(
            "The model reads its class names, and its file holds no text tower to read them again. "
            f'Give the whole backbone with --backbone, as in --backbone "{model.backbone.name}", '
            "or leave the names out with --method instant."
        )


def require_same_pixels(model: Model, image_size: int | None, decoding: Decoding) -> None:
    if image_size not in (None, model.image_size) or decoding.stated() != model.decoding.stated():
        raise InputError(
            "An update cannot change --image-size, --pixel-range or --bands, since the kept images "
            "have been through them. Leave them as they were, or fit again on all the images."
        )


def require_nothing_lost(path: Path, digests: Collection[str]) -> None:
    """Refuse to replace a model that has kept an image whose digest is not among these."""
    if not path.is_file() or not is_of_kind(path, "a model"):
        return
    try:
        pixels = ModelFile.read(path).group("kept").get("pixels", ())
    except InputError:  # It is damaged, or of a later release, so we cannot tell.
        if b'"kept.pixels"' not in path.read_bytes():
            return
        raise InputError(
            f"{path} has kept images, and cannot be read. Choose another name, or add --overwrite."
        ) from None
    if lost := {image_digest(image.numpy()) for image in pixels} - set(digests):
        raise InputError(
            f"{path} has kept {len(lost)} labelled image(s) that this fit lacks, and they would be "
            f"lost. Add to them with --update {path}, choose another name, or add --overwrite."
        )


def stored_flags(model: Model) -> dict[str, Any]:
    """The flags of `fit` that made this model, as far as it has them."""
    method = model.training["method"]
    needs_flag = method not in ("instant", "instant+names")  # They are calibrated without it.
    flags = {"method": method, "calibrate": model.is_calibrated and needs_flag}
    flags |= model.training.get("wording", {})
    flags |= {"image_size": model.image_size, "keep_images": model.kept is not None}
    flags |= {"pixel_range": model.decoding.pixel_range, "bands": model.decoding.bands}
    return {**flags, **model.training["settings"], **(model.kept.flags if model.kept else {})}


def with_kept_images(
    model: Model,
    images: Iterable[Any],
    labels: Sequence[Label],
    groups: Sequence[str | None],
    decoding: Decoding,
) -> tuple[list[Decoded], list[Label], list[str | None]]:
    """The new images and then the kept ones. An image that comes again has only its new label."""
    kept = model.kept
    assert kept is not None
    decoded = list(read_pixels(images, model.image_size, decoding))
    if not decoded:
        raise InputError("Give at least one image.")
    labels, groups = _like(model.classes, labels), list(groups)
    again: dict[str, list[int]] = {}
    for position, (_, pixels) in enumerate(decoded):
        if not isinstance(pixels, UnreadableImage):
            again.setdefault(image_digest(pixels), []).append(position)

    corrected = 0
    for name, pixels, index, group in zip(
        kept.names, kept.pixels.numpy(), kept.labels.tolist(), kept.groups, strict=True
    ):
        label, positions = model.classes[index], again.get(image_digest(pixels), [])
        if not positions:
            decoded.append(Decoded(name, pixels))
            labels.append(label)
            groups.append(group)
        elif all(labels[position] != label for position in positions):
            corrected += 1
        for position in positions:
            if groups[position] is None:
                groups[position] = group

    added = sum(not isinstance(own, UnreadableImage) for _, own in decoded) - len(kept.labels)
    logger.info("Updating with %d more image(s) and %d corrected label(s).", added, corrected)
    classes = set(labels)
    if fresh := sorted(classes - set(model.classes)):
        logger.info("New class(es): %s.", quoted(fresh))
    if gone := [label for label in model.classes if label not in classes]:
        logger.warning("No image is left in %s, which the model will not have.", quoted(gone))
    return decoded, labels, groups


def _like(classes: Sequence[Label], labels: Sequence[Label]) -> list[Label]:
    """Labels of the classes' own type. A folder's name is text, even if it stands for a number."""
    labels = one_spelling(labels, classes)
    if isinstance(classes[0], str):
        return [str(label) for label in labels]
    try:
        return [label if label in classes else int(label) for label in labels]
    except ValueError as error:
        raise InputError(
            f"The model's classes are numbers, such as {classes[0]}, so new labels must be too."
        ) from error
