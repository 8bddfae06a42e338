"""The vision models of transformers. That library is slow to import, so it is imported on use."""

import inspect
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from fsl_wfrm.backbones import hub
from fsl_wfrm.backbones.adaptation import Weights
from fsl_wfrm.backbones.backbone import (
    ANTIALIAS_BELOW,
    Architecture,
    Backbone,
    TextTower,
    square_side,
)
from fsl_wfrm.backbones.checkpoints import WeightsFile, require_fit
from fsl_wfrm.backbones.configs import pixels_of
from fsl_wfrm.errors import InputError, first_line
from fsl_wfrm.settings import IMAGE_SIZE

# The library's own feature for these comes after a projection that their plain vision model lacks.
_PROJECTED = {
    "clip_vision_model": "CLIPVisionModelWithProjection",
    "metaclip_2_vision_model": "MetaClip2VisionModelWithProjection",
}
_TEXT_TOWERS = {"clip": "CLIPTextModelWithProjection", "siglip": "SiglipTextModel"}
# These were trained through their patches, so their pooler is untrained, stale or absent.
_MEAN_PATCH = {
    "SiglipForImageClassification",
    "CLIPForImageClassification",
    "MetaClip2ForImageClassification",
    "BeitForMaskedImageModeling",
}


def load_transformers(
    source: hub.Source,
    config: hub.Config,
    image_size: int | None,
    file: WeightsFile | None,
    *,
    pooler_output: bool = False,
) -> Backbone:
    """From a folder or a repository, or from its `config` and the weights in `file`.

    With `pooler_output`, the feature is that even for a model that was trained on its patches.
    """
    name = str(source)
    classifies_patches = bool(_MEAN_PATCH & set(config.get("architectures") or ()))
    mean_patch = classifies_patches and not pooler_output
    with using_transformers(name) as library:
        kind, settings = _image_tower(library, name, config, mean_patch)
        if file is None:
            path = hub.find_weights(source, *hub.weight_files(config))
            # transformers finds a tower among other weights only if it can build that by itself.
            if mean_patch or type(settings) not in library.MODEL_MAPPING:
                file = WeightsFile.read(path)
        if file is None:
            model = _load(name, kind, settings, None, path.parent)
        else:
            model = _load(name, kind, settings, _tower_weights(file, kind, settings))
        size, native = _default_size(model), getattr(settings, "image_size", None)
        image_size = image_size or size
        if isinstance(native, int) and image_size < min(native, ANTIALIAS_BELOW):
            model = _with_fewer_positions(name, model, image_size)

    architecture = {"type": "transformers", "class": kind.__name__, "config": _inert(model.config)}
    if getattr(model, "pooler", True) is None:
        architecture["pooler"] = False
    if mean_patch:
        architecture["mean_patch"] = True
        model.register_forward_hook(_pool_patches)
    text_tower = None
    if config["model_type"] in _TEXT_TOWERS and not classifies_patches:
        weights, part = (file.path, file.part) if file else (path, "")
        place = source.absolute() if isinstance(source, Path) else source
        text_tower = TextTower(place, config, weights.absolute(), part)
    pixels = pixels_of(source, config)
    return Backbone(name, model, pixels, architecture, default_size=size, text_tower=text_tower)


def load_text_tower(library: Any, tower: TextTower) -> Any:
    model_type = tower.config["model_type"]
    whole = library.CONFIG_MAPPING[model_type].from_dict(_inert(tower.config))
    kind, settings = getattr(library, _TEXT_TOWERS[model_type]), whole.text_config
    if model_type == "clip":
        settings.projection_dim = whole.projection_dim
    return _load(str(tower.weights), kind, settings, _tower_weights(tower.read(), kind, settings))


def _image_tower(library: Any, name: str, config: hub.Config, mean_patch: bool) -> tuple[Any, Any]:
    """The class that makes a feature of an image, and its settings."""
    if config.get("model_type") not in library.CONFIG_MAPPING:
        raise InputError(
            f'"{name}" has the model type "{config.get("model_type")}", which transformers '
            f"{library.__version__} lacks. Upgrade it. A repository's own code is never run."
        )
    whole = library.CONFIG_MAPPING[config["model_type"]].from_dict(config)
    settings = getattr(whole, "vision_config", whole)
    projected = _PROJECTED.get(settings.model_type)
    has_projection = whole.model_type in ("clip", "metaclip_2") and not mean_patch
    if projected and (has_projection or projected in (whole.architectures or ())):
        kind = getattr(library, projected)
        settings.projection_dim = whole.projection_dim
    elif type(settings) in library.MODEL_MAPPING:
        kind = library.MODEL_MAPPING[type(settings)]
    else:  # Most image towers are known only by the name of their class.
        kind = getattr(library, type(settings).__name__.removesuffix("Config") + "Model", None)
    if getattr(kind, "main_input_name", None) != "pixel_values":
        raise InputError(f'"{name}" is not a vision model: its type is "{whole.model_type}".')
    try:
        inspect.signature(kind.forward).bind("self", "pixels")
    except TypeError as error:
        raise InputError(
            f'"{name}" takes more than an image, as SigLIP 2\'s NaFlex models do. Use a '
            f"model of a fixed size, or its weights through timm. ({error})"
        ) from error
    if mean_patch and whole.model_type == "siglip":
        settings.vision_use_head = False
    if mean_patch and whole.model_type == "beit":
        settings.use_mean_pooling = False  # This moves the last norm from the pooler to the tokens.
    return kind, settings


def _tower_weights(file: WeightsFile, kind: Any, settings: Any) -> Weights:
    with torch.device("meta"):
        empty = kind(settings)
    weights = file.find([*empty.state_dict(), *saved_weights(empty)])
    last_norm = ("layernorm.weight", "layernorm.bias")
    if settings.model_type == "beit" and last_norm[0] in empty.state_dict().keys() - weights.keys():
        beside = file.find([*last_norm, "lm_head.weight"])  # Pretraining keeps it with its head.
        weights |= {name: beside[name] for name in last_norm if name in beside}
    return weights


def _pool_patches(module: nn.Module, inputs: object, output: Any) -> None:
    tokens = output.last_hidden_state
    patches = math.isqrt(tokens.shape[1]) ** 2  # Any class token comes before them.
    output["pooler_output"] = tokens[:, -patches:].mean(dim=1)


def _default_size(model: Any) -> int:
    """Learned positions fix a model's size, except DINOv2's, which was trained mostly at 224."""
    names = [name for name, _ in model.named_parameters()]
    has_positions = any(re.search("position|pos_|attention_biases", name) for name in names)
    if not has_positions or model.config.model_type.startswith("dinov2"):
        return IMAGE_SIZE
    return square_side(getattr(model.config, "image_size", None) or IMAGE_SIZE)


def build_transformers(
    architecture: Architecture, weights: Weights | None = None, name: str = ""
) -> nn.Module:
    with using_transformers(name) as library:
        kind: Any = getattr(library, architecture["class"], None)
        if library.PreTrainedModel not in getattr(kind, "__mro__", ()):
            raise InputError(f'transformers has no model "{architecture["class"]}". Upgrade it.')
        settings = kind.config_class.from_dict(_inert(architecture["config"]))
        model = kind(settings) if weights is None else _load(name, kind, settings, weights)
    if architecture.get("pooler") is False:
        model.pooler = None
    if architecture.get("mean_patch"):
        model.register_forward_hook(_pool_patches)
    assert isinstance(model, nn.Module)
    return model


def saved_weights(model: Any) -> dict[str, Tensor]:
    """Under the names that transformers saves, which last. Its names in memory do not."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, model.state_dict()))


def _load(
    name: str, kind: Any, settings: Any, weights: Weights | None, folder: Path | None = None
) -> Any:
    model, report = kind.from_pretrained(
        folder,
        config=settings,
        # Copies, because the module takes these very tensors for its own.
        state_dict=weights and {key: value.clone() for key, value in weights.items()},
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # So that they are reported, and refused below.
    )
    missing = [key for key in report["missing_keys"] if not key.startswith("pooler.")]
    if len(missing) < len(report["missing_keys"]):  # Classifiers of ViTs are saved without one.
        model.pooler = None
    misshapen = [f"{key} has another shape" for key, *_ in report["mismatched_keys"]]
    require_fit(name, "its config.json", sorted(missing), report["unexpected_keys"], misshapen)
    return model


def _with_fewer_positions(name: str, model: Any, image_size: int) -> Any:
    """transformers would shrink learned positions without antialiasing."""
    weights, settings = model.state_dict(), model.config
    tables = [key for key in weights if "embeddings.position_embedding" in key]
    if len(tables) != 1 or not isinstance(patch := getattr(settings, "patch_size", None), int):
        return model
    table, old, new = weights[tables[0]], settings.image_size // patch, image_size // patch
    rows = table.reshape(1, -1, table.shape[-1])
    if not new or math.isqrt(rows.shape[1]) != old:
        return model
    resized = resample_abs_pos_embed(rows, [new] * 2, [old] * 2, rows.shape[1] - old**2)
    weights[tables[0]] = resized.reshape(*table.shape[:-2], -1, table.shape[-1])
    settings.image_size = image_size
    return _load(name, type(model), settings, weights)


def _inert(settings: Any) -> hub.Config:
    """Without labels and paths, or anything that would make the library fetch code."""
    content = settings if isinstance(settings, dict) else settings.to_dict()
    unwanted = ("_implementation", "_name_or_path", "id2label", "label2id", "auto_map", "_version")
    kept = {key: value for key, value in content.items() if not str(key).endswith(unwanted)}
    return {key: _inert(own) if isinstance(own, dict) else own for key, own in kept.items()}


@contextmanager
def using_transformers(name: str) -> Iterator[Any]:
    """transformers, without its progress bars and its reports of what we refuse or drop."""
    import transformers
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f'transformers cannot load "{name}". Check its files. '
            f"({type(error).__name__}: {first_line(error)})"
        ) from error
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
