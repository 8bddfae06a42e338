"""timm's models, loaded strictly: by name, from a folder or a repository, or from a lone file."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import timm
import torch
from torch import nn

from fsl_wfrm.backbones import hub
from fsl_wfrm.backbones.backbone import Backbone, square_side
from fsl_wfrm.backbones.checkpoints import WeightsFile, require_fit
from fsl_wfrm.backbones.plainvit import Conventions, as_built, unsupported
from fsl_wfrm.errors import InputError, first_line
from fsl_wfrm.settings import IMAGE_SIZE


def load_timm(
    source: str,
    architecture: str,
    arguments: dict[str, Any],
    image_size: int | None,
    file: WeightsFile | None,
    *,
    whole: bool,
    random: bool,
    input_size: Sequence[int] | None = None,
    revision: str | None = None,
) -> Backbone:
    """`source` is what timm is asked for. With `whole`, even a plain ViT is left as its module.

    `input_size` is what the weights' own configuration states. `revision` is of the repository
    that timm keeps for a model's name.
    """
    arguments = {key: value for key, value in arguments.items() if key != "num_classes"}

    def create(**options: Any) -> nn.Module:
        return timm.create_model(source, num_classes=0, **arguments, **options)

    with _explaining(source, architecture, is_local=file is not None or random):
        plain = not whole and architecture.startswith(("vit_", "deit", "flexivit", "test_vit"))
        if plain:
            with torch.device("meta"):
                plain = unsupported(create()) is None
        defaults = timm.models.get_pretrained_cfg(architecture)
        size = IMAGE_SIZE
        if defaults is not None and defaults.fixed_input_size:
            if "dinov2" not in architecture:  # It was trained mostly at 224, though made for 518.
                size = square_side(arguments.get("img_size") or (input_size or defaults.input_size))
            if not plain:
                arguments["img_size"] = image_size or size
        own: dict[str, Any] | None = None
        repository = None
        if file is not None:  # Through timm, which knows other projects' names for its tensors.
            own = {"state_dict": file.find(create().state_dict()), "custom_load": False}
            own |= {"source": None, "url": None, "hf_hub_id": None}
            own["num_classes"] = 1  # Or timm would refuse a head on weights published without one.
        elif source == architecture and not random and defaults and defaults.hf_hub_id:
            repository = hub.Repository(defaults.hf_hub_id, revision)
            own = {"hf_hub_id": timm_name(repository)}
        with _watching_loads() as results:
            model = create(pretrained=not random, pretrained_cfg_overlay=own)

    heads = vars(model)["pretrained_cfg"].get("classifier") or ()
    heads = (heads,) if isinstance(heads, str) else heads
    for missing, extra in results[-1:]:
        extra = [key for key in extra if not key.startswith(tuple(f"{h}." for h in heads))]
        if source == architecture and file is None:
            # Of timm's own files, DLA's hold unused layers and ConvNeXt V2's may lack a last norm.
            missing, extra = [key for key in missing if not key.startswith("head.norm.")], []
        require_fit(str(file.path) if file else source, architecture, missing, extra)
    pixels = timm.data.resolve_model_data_config(model)
    conventions = Conventions(mean=tuple(pixels["mean"]), std=tuple(pixels["std"]))
    # Paths say where the weights came from, and are no part of the network.
    lasting = {k: v for k, v in arguments.items() if k not in ("checkpoint_path", "cache_dir")}
    description = {"type": "timm", "name": architecture, "arguments": lasting}
    return Backbone(
        source,
        model,
        as_built(model, conventions) if plain else conventions,
        None if plain else description,
        default_size=size,
        commit=repository.commit() if repository else None,
    )


def timm_name(repository: hub.Repository) -> str:
    return f"{repository}@{repository.revision}" if repository.revision else repository.name


def load_open_clip(
    config: hub.Config,
    arguments: dict[str, Any],
    image_size: int | None,
    file: WeightsFile,
    whole: bool,
) -> Backbone:
    """The image tower that an open_clip_config.json describes, before its projection."""
    model = config.get("model_cfg", {})
    vision = model.get("vision_cfg", {})
    name, sizes = vision.get("timm_model_name"), {}
    if name is None:
        if not isinstance(vision.get("layers"), int):
            raise InputError(
                f"{file.path} has an image tower that is neither timm's nor a ViT. Name timm's "
                "model for it, as in FILE@architecture=resnet50_clip."
            )
        name = f"vit_base_patch16_clip_{'quickgelu_' * bool(model.get('quick_gelu'))}224"
        sizes = {"embed_dim": vision["width"], "depth": vision["layers"]}
        sizes |= {"num_heads": vision["width"] // vision.get("head_width", 64)}
        sizes |= {"patch_size": vision["patch_size"], "img_size": vision.get("image_size", 224)}
        sizes |= {"mlp_ratio": vision.get("mlp_ratio", 4)}
    found = load_timm(name, name, sizes | arguments, image_size, file, whole=whole, random=False)
    pixels = config.get("preprocess_cfg", {})
    stated = {key: tuple(pixels[key]) for key in ("mean", "std") if key in pixels}
    return replace(found, conventions=replace(found.conventions, **stated))  # type: ignore[arg-type]


@contextmanager
def _watching_loads() -> Iterator[list[Any]]:
    """The missing and the extra keys of any load, which timm forgives once it has dropped a head.

    timm builds and loads in one call, so each module is given its hook as it is built.
    """
    results: list[Any] = []
    with ExitStack() as hooks:

        def watch(parent: nn.Module, name: str, child: nn.Module) -> None:
            hook = parent.register_load_state_dict_post_hook(lambda _, keys: results.append(keys))
            hooks.enter_context(hook)

        hooks.enter_context(nn.modules.module.register_module_module_registration_hook(watch))
        yield results


@contextmanager
def _explaining(source: str, architecture: str, is_local: bool) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if "state_dict" in str(error):
            raise InputError(
                f'The weights of "{source}" do not fit {architecture}. Use the files of one model. '
                f"({' '.join(str(error).split())[:300]})"
            ) from error
        refused = isinstance(error, TypeError | AssertionError)
        if is_local or refused or source.startswith("local-dir:"):
            raise InputError(
                f'timm cannot load "{source}": {first_line(error)}. Check its files, any settings '
                "after an @, and --image-size."
            ) from error
        raise hub.unavailable(source, error) from error
