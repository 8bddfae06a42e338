"""What --backbone, --weights, --tune and --image-size mean together."""

from dataclasses import replace
from pathlib import Path

import torch

from fsl_wfrm.backbones import load_backbone
from fsl_wfrm.backbones.backbone import MAX_IMAGE_SIZE
from fsl_wfrm.backbones.loading import RANDOM
from fsl_wfrm.dg.network.extractor import Extractor
from fsl_wfrm.dg.recipes import Recipe
from fsl_wfrm.errors import InputError, require_integer
from fsl_wfrm.model.file import ModelFile
from fsl_wfrm.runtime.arguments import Names, StrPath, names
from fsl_wfrm.runtime.atomic import is_of_kind

_FROM_SCRATCH = ("convnet", "domainbed-convnet")


def choose_extractor(
    recipe: Recipe,
    backbone: StrPath | None,
    weights: StrPath | None,
    tune: Names | None,
    image_size: int | None,
) -> Extractor:
    if image_size is not None:
        require_integer("--image-size", image_size, 1, MAX_IMAGE_SIZE)
        image_size = int(image_size)
    if recipe.frozen and tune is not None:
        raise InputError("This recipe trains nothing of the backbone. Leave out --tune.")
    parts = None if tune is None else names("--tune", tune)
    name = recipe.backbone if backbone is None else str(backbone)
    path = Path(name).expanduser()
    if path.is_file() and is_of_kind(path, "a model"):
        if weights is not None:
            raise InputError(f"{path} holds its own weights. Leave out --weights.")
        extractor = _from_model(path, image_size)
    else:
        file, size = None if weights is None else str(weights), image_size or recipe.image_size
        whole = parts != ["offsets"] and not recipe.frozen
        torch.default_generator.manual_seed(0)  # Random weights that stay frozen are fingerprinted.
        found = load_backbone(name, size, weights=file, whole=whole)
        is_random = whole and (file == RANDOM or (file is None and name in _FROM_SCRATCH))
        if found.is_plain_vit and file is not None:
            raise InputError("A frozen ViT takes no --weights. Give its file as --backbone.")
        start = None if is_random or found.is_plain_vit else found.model.state_dict()
        extractor = Extractor(found, size or found.default_size, start)

    if recipe.frozen:
        return extractor
    if (architecture := extractor.backbone.architecture) is None:
        if parts not in (None, ["offsets"]):
            raise InputError(
                f'"{name}" can only be a frozen ViT, with --tune offsets. To train a whole ViT, '
                "give its timm name, such as vit_small_patch14_dinov2."
            )
        return extractor
    if parts == ["offsets"]:
        raise InputError(f'--tune offsets needs a plain ViT, such as dinov2-small, not "{name}".')
    if parts is None:
        is_resnet = "resnet" in architecture.get("name", "")
        parts = names("--tune", recipe.tune if is_resnet else "all")
    return extractor if parts == ["all"] else replace(extractor, tune=tuple(sorted(parts)))


def _from_model(path: Path, image_size: int | None) -> Extractor:
    file = ModelFile.read(path)
    if not file.is_from_dg:
        raise InputError(f"{path} was made by `fit`, not `dg`. Give its backbone instead.")
    model = file.model()
    backbone, weights = model.backbone, model.adaptation.tensors()
    if not backbone.is_plain_vit:
        backbone, weights = (
            replace(backbone, name=str(path.absolute())),
            backbone.model.state_dict(),
        )
    return Extractor(backbone, image_size or model.image_size, weights, model.seen or ())
