"""What the configuration and the image processor of a model of transformers say about its use."""

import math
from dataclasses import replace
from typing import Any

from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from fsl_wfrm.backbones.hub import Config, Source, find_file, read_json
from fsl_wfrm.backbones.plainvit import IMAGENET_MEAN, IMAGENET_STD, Conventions
from fsl_wfrm.errors import InputError

_MODEL_TYPES = ("vit", "dinov2", "dinov2_with_registers")
_FAMILY_PIXELS: dict[str, tuple[Any, Any]] = dict.fromkeys(("vit", "siglip", "beit"), (0.5, 0.5))
_FAMILY_PIXELS |= dict.fromkeys(("clip", "metaclip_2"), (OPENAI_CLIP_MEAN, OPENAI_CLIP_STD))
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "silu": "silu",
}


def is_plain_vit(config: Config) -> bool:
    known = config.get("model_type") in _MODEL_TYPES and not config.get("use_swiglu_ffn")
    return known and config.get("hidden_act", "gelu") in _ACTIVATIONS


def conventions_of(source: Source, config: Config) -> Conventions:
    """What transformers would do with a plain ViT's configuration, including its defaults."""
    kind = config["model_type"]
    return replace(
        pixels_of(source, config),
        heads=config.get("num_attention_heads"),
        norm_eps=config.get("layer_norm_eps", 1e-12 if kind == "vit" else 1e-6),
        activation=_ACTIVATIONS[config.get("hidden_act", "gelu")],
        antialias_positions=kind == "dinov2_with_registers",
    )


def pixels_of(source: Source, config: Config) -> Conventions:
    """The mean and deviation that do to values from 0 to 1 all that the image processor does.

    Where the model has no processor, they are those of its family.
    """
    processor = _processor(source)
    if processor.get("do_flip_channel_order", config["model_type"].startswith("mobilevit")):
        raise InputError(f'"{source}" takes BGR images. Use its weights through timm.')
    family = config["model_type"].removesuffix("_vision_model")
    usual_mean, usual_std = _FAMILY_PIXELS.get(family, (IMAGENET_MEAN, IMAGENET_STD))
    mean = _per_channel(processor.get("image_mean", usual_mean))
    std = _per_channel(processor.get("image_std", usual_std))

    normalises = processor.get("do_normalize", True)
    black, span = _rescaling(processor, is_unit=normalises and max(std) <= 1)
    # With `include_top`, EfficientNet's processor divides by the deviation once more.
    divisions = bool(normalises) + bool(processor.get("include_top"))
    return Conventions(
        mean=tuple(((value if normalises else 0) - black) / span for value in mean),
        std=tuple(value**divisions / span for value in std),
    )


def _processor(source: Source) -> Config:
    path = find_file(source, "preprocessor_config.json", "processor_config.json")
    if path is None:
        return {}
    content = read_json(path)
    if path.name == "processor_config.json":
        content = content.get("image_processor", {})
    return {key: value for key, value in content.items() if value is not None}


def _rescaling(processor: Config, is_unit: bool) -> tuple[float, float]:
    """What black becomes before normalising, and how far above it white lies."""
    if not processor.get("do_rescale", True):
        # A deviation that suits values from 0 to 1 shows that the processor was given those.
        return 0, (1 if is_unit else 255)
    span = 255 * processor.get("rescale_factor", 1 / 255)
    black = -1 if processor.get("rescale_offset") else 0
    return black, (1 if math.isclose(span, 1) else span)


def _per_channel(value: float | list[float] | tuple[float, ...]) -> tuple[float, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,) * 3
