"""Building the module of an architecture, and calling it, whichever library it is from."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import timm
import torch
import torchvision
from torch import Tensor, nn

from fsl_wfrm.backbones.adaptation import Weights
from fsl_wfrm.backbones.backbone import Architecture
from fsl_wfrm.backbones.from_transformers import build_transformers
from fsl_wfrm.errors import InputError, explaining_memory, first_line, require_choice


def _timm(architecture: Architecture, image_size: int) -> nn.Module:
    name = architecture["name"]
    if ":" in name or not timm.is_model(name):
        raise InputError(f'timm {timm.__version__} has no model "{name}". Upgrade it.')
    # Named, so that a file's own arguments cannot make timm read or fetch anything.
    inert: dict[str, Any] = dict.fromkeys(
        ("pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir")
    )
    arguments = architecture["arguments"]
    return timm.create_model(name, pretrained=False, num_classes=0, **inert, **arguments)


def _alexnet(architecture: Architecture, image_size: int) -> nn.Module:
    model = torchvision.models.alexnet()
    model.classifier = model.classifier[: 6 if architecture["relu"] else 5]  # Up to FC7.
    assert isinstance(model, nn.Module)
    return model


def _convnet(architecture: Architecture, image_size: int) -> nn.Module:
    """Two 5×5 convolutions and a dense layer, for digits."""
    side = ((image_size - 4) // 2 - 4) // 2
    if side < 1:
        raise ValueError("it needs at least 16")
    return nn.Sequential(
        nn.Conv2d(3, 32, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(32, 64, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(64 * side * side, 64),
        nn.ReLU(),
    )


def _domainbed_convnet(architecture: Architecture, image_size: int) -> nn.Module:
    """DomainBed's network for digits: four 3×3 convolutions, and their mean over positions."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((3, 64, 1), (64, 128, 2), (128, 128, 1), (128, 128, 1)):
        layers += nn.Conv2d(inputs, outputs, 3, stride, 1), nn.ReLU(), nn.GroupNorm(8, outputs)
    return nn.Sequential(*layers)  # `pooled` takes the mean.


BUILDERS: dict[str, Callable[[Architecture, int], nn.Module]] = {
    "timm": _timm,
    "transformers": lambda architecture, _: build_transformers(architecture),
    "alexnet": _alexnet,
    "convnet": _convnet,
    "domainbed-convnet": _domainbed_convnet,
}


def build_module(
    name: str, architecture: Architecture, image_size: int, weights: Weights | None = None
) -> nn.Module:
    """A module of its own. It starts from torch's random stream, and then takes any `weights`."""
    require_choice("kind of architecture", architecture["type"], BUILDERS)
    with explaining_size(name, image_size):
        if architecture["type"] == "transformers":  # It alone knows its tensors' other names.
            return build_transformers(architecture, weights, name)
        module = BUILDERS[architecture["type"]](architecture, image_size)
        if weights is not None:
            module.load_state_dict(weights)
        return module


def shell(module: nn.Module) -> nn.Module:
    """A copy around the same tensors, to swap them in and to take transformers' lasting hooks."""
    return deepcopy(module, {id(t): t for t in (*module.parameters(), *module.buffers())})


def run(module: nn.Module, images: Tensor, tensors: Weights | None = None, **options: bool) -> Any:
    """What the module makes of normalised images, with `tensors` in place of its own."""
    if "interpolate_pos_encoding" in inspect.signature(module.forward).parameters:
        options["interpolate_pos_encoding"] = True
    return torch.func.functional_call(module, dict(tensors or {}), (images,), options)


def pooled(output: Any) -> Tensor:
    """[B, D]: the feature in what `run` gave."""
    if not isinstance(output, Tensor):
        names = ("image_embeds", "pooler_output", "last_hidden_state")
        output = next(output[name] for name in names if output.get(name) is not None)
    if output.ndim == 3:  # Tokens that do not fill a square begin with a class token.
        output = output[:, 0] if output.shape[1] ** 0.5 % 1 else output.mean(dim=1)
    feature: Tensor = output.mean(dim=(2, 3)) if output.ndim == 4 else output
    return feature


@contextmanager
def explaining_size(name: str, image_size: int) -> Iterator[None]:
    """Libraries refuse an image size in many ways, as they build a model or first run it."""
    try:
        with explaining_memory(f'building "{name}"', "Free some, or lower --image-size"):
            yield
    except InputError:
        raise
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:
        if "state_dict" in str(error):
            raise InputError(
                f'The weights of "{name}" do not fit it at {image_size} pixels. Check the weights '
                f"and --image-size. ({' '.join(str(error).split())[:300]})"
            ) from error
        raise InputError(
            f'"{name}" cannot take images of {image_size} pixels. Change --image-size. '
            f"({first_line(error)})"
        ) from error
