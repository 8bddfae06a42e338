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
from fsl_wfrm.backbones.backbone import ANTIALIAS_BELOW, Architecture, Backbone, square_side
from fsl_wfrm.backbones.checkpoints import WeightsFile, require_fit
from fsl_wfrm.errors import InputError, first_line
from fsl_wfrm.settings import IMAGE_SIZE

# The library's own feature for CLIP comes after a projection that its plain vision model lacks.
_PROJECTED = {"clip_vision_model": "CLIPVisionModelWithProjection"}


def load_transformers(
    source: str | Path, config: hub.Config, image_size: int | None, file: WeightsFile | None
) -> Backbone:
    """From a folder or a repository, or from its `config` and the weights in `file`."""
    with _library(str(source)) as library:
        if config.get("model_type") not in library.CONFIG_MAPPING:
            raise InputError(
                f'"{source}" has the model type "{config.get("model_type")}", which transformers '
                f"{library.__version__} lacks. Upgrade it. A repository's own code is never run."
            )
        whole = library.CONFIG_MAPPING[config["model_type"]].from_dict(config)
        settings = getattr(whole, "vision_config", whole)
        kind = library.MODEL_MAPPING[type(settings)]
        if whole.model_type == "clip" or _PROJECTED.get(settings.model_type) in (
            whole.architectures or ()
        ):
            kind = getattr(library, _PROJECTED[settings.model_type])
            settings.projection_dim = whole.projection_dim
        if kind.main_input_name != "pixel_values":
            raise InputError(f'"{source}" is not a vision model: its type is "{whole.model_type}".')
        try:
            inspect.signature(kind.forward).bind("self", "pixels")
        except TypeError as error:
            raise InputError(
                f'"{source}" takes more than an image, as SigLIP 2\'s NaFlex models do. Use a '
                f"model of a fixed size, or its weights through timm. ({error})"
            ) from error

        weights = None
        if file is not None:
            with torch.device("meta"):
                empty = kind(settings)
            weights = file.find([*empty.state_dict(), *saved_weights(empty)])
        model = _load(str(source), kind, settings, weights, None if file else source)
        size, native = _default_size(model), getattr(settings, "image_size", None)
        image_size = image_size or size
        if isinstance(native, int) and image_size < min(native, ANTIALIAS_BELOW):
            model = _with_fewer_positions(str(source), model, image_size)

    architecture = {"type": "transformers", "class": kind.__name__, "config": _inert(model.config)}
    if getattr(model, "pooler", True) is None:
        architecture["pooler"] = False
    pixels = hub.pixels_of(source, config)
    return Backbone(str(source), model, pixels, architecture, default_size=size)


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
    with _library(name) as library:
        kind: Any = getattr(library, architecture["class"], None)
        if library.PreTrainedModel not in getattr(kind, "__mro__", ()):
            raise InputError(f'transformers has no model "{architecture["class"]}". Upgrade it.')
        settings = kind.config_class.from_dict(_inert(architecture["config"]))
        model = kind(settings) if weights is None else _load(name, kind, settings, weights)
    if architecture.get("pooler") is False:
        model.pooler = None
    assert isinstance(model, nn.Module)
    return model


def saved_weights(model: Any) -> dict[str, Tensor]:
    """Under the names that transformers saves, which last. Its names in memory do not."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, model.state_dict()))


def _load(
    name: str, kind: Any, settings: Any, weights: Weights | None, source: str | Path | None = None
) -> Any:
    model, report = kind.from_pretrained(
        source,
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
    return {key: value for key, value in content.items() if not key.endswith(unwanted)}


@contextmanager
def _library(name: str) -> Iterator[Any]:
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
            f'transformers cannot load "{name}". Check its files, or the name and the network. '
            f"({type(error).__name__}: {first_line(error)})"
        ) from error
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
