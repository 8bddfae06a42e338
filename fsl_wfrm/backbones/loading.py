"""The one loader: from a name or a path to a backbone. docs/backbones.md lists what it takes."""

import json
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision

from fsl_wfrm.backbones import hub
from fsl_wfrm.backbones.backbone import ANTIALIAS_BELOW, MAX_IMAGE_SIZE, Backbone
from fsl_wfrm.backbones.checkpoints import WeightsFile, require_finite, to_timm_layout
from fsl_wfrm.backbones.configs import conventions_of, is_plain_vit
from fsl_wfrm.backbones.embedding import require_whole_patches
from fsl_wfrm.backbones.from_timm import load_open_clip, load_timm, timm_name
from fsl_wfrm.backbones.from_transformers import load_transformers
from fsl_wfrm.backbones.hub import OPEN_CLIP_FILES, WEIGHT_FILES
from fsl_wfrm.backbones.metatrained import BackboneFile
from fsl_wfrm.backbones.modules import build_module, explaining_size, run, shell
from fsl_wfrm.backbones.plainvit import Conventions, as_built, build_vit, is_dinov2
from fsl_wfrm.errors import InputError, require_integer
from fsl_wfrm.runtime.atomic import is_of_kind
from fsl_wfrm.settings import IMAGE_SIZE

logger = logging.getLogger(__name__)

RANDOM = "random"
ALIASES = {
    "dinov2-small": "facebook/dinov2-small",
    "dino-vits16": "vit_small_patch16_224.dino",
}
BUILT_IN: dict[str, dict[str, Any]] = {
    "alexnet": {"type": "alexnet", "relu": True},
    "alexnet-before-relu": {"type": "alexnet", "relu": False},
    "convnet": {"type": "convnet"},
    "domainbed-convnet": {"type": "domainbed-convnet"},
}
_WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt")
_VIT_NAMES = ("cls_token", "embeddings.cls_token", "blocks.0.attn.qkv.weight")
_OWN_SETTINGS = ("architecture", "part", "revision")
_SETTING = re.compile(r"@(\w+)=([^@]*)")


@torch.inference_mode(False)  # The result may be cached, and used later for fine-tuning.
def load_backbone(
    source: str | os.PathLike[str],
    image_size: int | None = IMAGE_SIZE,
    *,
    weights: str | None = None,
    whole: bool = False,
    commit: str | None = None,
    pooler_output: bool = False,
) -> Backbone:
    """Load an alias, a timm name, a Hub repository, or a local file or folder.

    Any of them may end in settings, as in `last.ckpt@architecture=resnet18`. `weights` is a file
    to use in place of the source's own, or "random". With `whole`, one of timm's plain ViTs is
    left as a module for `dg` to train.

    A size that the backbone cannot take is refused. None stands for its `default_size`.

    A model file gets its backbone back with the `commit` that it recorded, and with
    `pooler_output` if its feature is what the model's class in transformers gives.
    """
    if image_size is not None:
        require_integer("--image-size", image_size, 1, MAX_IMAGE_SIZE)
        image_size = int(image_size)
    name, settings = split_settings(os.fspath(source))
    path = Path(name).expanduser()
    is_local = name not in (*ALIASES, *BUILT_IN, "") and path.exists()
    given = dict(_SETTING.findall(settings))
    whole, revision = whole and name not in ALIASES, commit or given.get("revision")
    request = _Request(image_size, settings, weights, whole, revision, pooler_output)
    with torch.random.fork_rng(devices=[]):  # Libraries initialise at random before they load.
        if is_local:
            name = str(path.absolute())
            backbone = request.from_file(path) if path.is_file() else request.from_folder(path)
        elif weights is None and name not in BUILT_IN:
            backbone = _downloaded(request, ALIASES.get(name, name))
        else:
            backbone = request.from_name(ALIASES.get(name, name))
        require_finite(name, backbone.model.state_dict())
        if "revision" in given and backbone.commit is None:
            raise InputError(f'"{name}" is not taken from Hugging Face. Leave out @revision.')
        if folder := _local_architecture(given.get("architecture")):
            settings = re.sub("(?<=@architecture=)[^@]*", lambda _: str(folder), settings)
        backbone = replace(backbone, name=name + settings)
        _require_size(backbone, image_size or backbone.default_size)
    return backbone


def _local_architecture(name: str | None) -> Path | None:
    if not name or timm.is_model(name) or not Path(name).expanduser().is_dir():
        return None
    return Path(name).expanduser().absolute()


def _require_size(backbone: Backbone, image_size: int) -> None:
    if backbone.is_plain_vit:
        require_whole_patches(backbone, image_size)
        return
    with explaining_size(backbone.name, image_size), torch.no_grad():  # Only a trial can tell.
        run(shell(backbone.model), torch.zeros(1, 3, image_size, image_size))


def split_settings(source: str) -> tuple[str, str]:
    """A name or a path, and the settings after it. A path that exists is taken whole."""
    found = re.search(f"({_SETTING.pattern})+$", source)
    if found is None or Path(source).expanduser().exists():
        return source, ""
    return source[: found.start()], found[0]


@lru_cache(maxsize=1)  # Cross-validation asks for the same weights again and again.
def _downloaded(request: "_Request", name: str) -> Backbone:
    return request.from_name(name)


@dataclass(frozen=True)
class _Request:
    image_size: int | None
    settings: str
    weights: str | None
    whole: bool
    revision: str | None
    pooler_output: bool

    def from_name(self, name: str, file: WeightsFile | None = None) -> Backbone:
        name = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
        if (
            name.endswith(_WEIGHT_SUFFIXES)
            or name.startswith((".", "/", "~"))
            or name.count("/") > 1
        ):
            raise InputError(f"The backbone {name} does not exist. Check the path.")
        file = file or self._file()
        if name in BUILT_IN:
            return self._built_in(name, file)
        if timm.is_model(known := name.removeprefix("timm/")):
            return self._timm(known, known, {}, file)
        if "/" not in name:
            raise InputError(
                f'Unknown backbone "{name}". Give {", ".join(ALIASES)}, the name of a timm model, '
                "a Hugging Face repository (owner/name), or a local file or folder."
            )
        repository = hub.Repository(name, self.revision)
        return replace(self.from_folder(repository, file), commit=repository.commit())

    def from_file(self, path: Path) -> Backbone:
        if self.weights is not None:
            raise InputError(f"{path} holds its own weights. Leave out --weights.")
        if is_of_kind(path, "a backbone"):
            self._refuse_arguments(path)
            own = BackboneFile.read(path)
            model = build_vit(str(path), own.weights, own.conventions)
            trained_at = own.training["settings"]["image_size"]
            backbone = Backbone(str(path), model, own.conventions)
            if trained_at == model.patch_embed.img_size[0]:
                backbone = replace(backbone, default_size=trained_at)
            shrinks = self._size(backbone) < ANTIALIAS_BELOW <= trained_at
            return self._sized(backbone) if shrinks else backbone

        file = self._file(path)
        assert file is not None
        if (architecture := self._given().get("architecture")) is not None:
            return self._of_architecture(str(architecture), file)
        config = hub.read_config(path.parent)
        if "architecture" in config and path.name in WEIGHT_FILES:
            return self.from_folder(path.parent)
        if path.name in OPEN_CLIP_FILES:
            return self.from_folder(path.parent, file)
        weights = file.find(_VIT_NAMES)
        if "cls_token" not in weights and config.keys() & {"architecture", "model_type"}:
            return self.from_folder(path.parent, file)
        if "embeddings.cls_token" in weights:
            if "encoder.layer.0.layer_scale1.lambda1" not in weights:
                raise InputError(f"{path} is a Hugging Face model. Put its config.json beside it.")
            registers = "embeddings.register_tokens" in weights
            config = {"model_type": "dinov2_with_registers" if registers else "dinov2"}
            return self._plain(str(path), file, conventions_of(path.parent, config), config)

        heads = file.metadata.get("num_heads", "")
        conventions = Conventions(heads=int(heads) if heads.isdecimal() else None)
        backbone = self._plain(str(path), file, conventions, {})
        logger.info(
            "%s has no configuration, so it is read as DINO's are: %d heads, GELU, ImageNet's "
            "mean and deviation.",
            path.name,
            backbone.conventions.heads,
        )
        return backbone

    def from_folder(self, source: hub.Source, file: WeightsFile | None = None) -> Backbone:
        """A local folder, or a repository. `file` stands in for its weights."""
        path, file = hub.find_file(source, *hub.CONFIG_FILES), file or self._file()
        config = hub.read_json(path) if path and path.name == "config.json" else {}
        if (architecture := self._given().get("architecture")) is not None:
            file = file or self._weights_in(source, *WEIGHT_FILES, *OPEN_CLIP_FILES)
            return self._of_architecture(str(architecture), file)
        if "architecture" in config:
            if isinstance(source, Path):
                location = f"local-dir:{source}"
            else:
                location = f"hf-hub:{timm_name(source)}"
            arguments = config.get("model_args") or {}
            # What transformers saves lies inside a wrapper of its own.
            if "model_type" in config or "part" in self._given():
                file = file or self._weights_in(source, *WEIGHT_FILES)
            published = config.get("pretrained_cfg", config).get("input_size")
            return self._timm(location, config["architecture"], arguments, file, published)
        if "model_type" not in config or (file and file.path.name in OPEN_CLIP_FILES):
            if not (config := hub.read_config(source, "open_clip_config.json")):
                raise InputError(
                    f'"{source}" has no config.json. Give the path of its weights, followed by '
                    "@architecture=NAME unless they are a plain ViT's."
                )
            file = file or self._weights_in(source, *OPEN_CLIP_FILES)
            found = load_open_clip(config, self._arguments(), self.image_size, file, self.whole)
            return self._sized(found)

        self._refuse_arguments(source)
        if self.weights == RANDOM:
            raise InputError(f'"{source}" cannot start at random. Use one of timm\'s models.')
        if self.pooler_output or not is_plain_vit(config):
            size = self.image_size
            return load_transformers(source, config, size, file, pooler_output=self.pooler_output)
        file = file or self._weights_in(source, *hub.weight_files(config))
        return self._plain(str(source), file, conventions_of(source, config), config)

    def _plain(
        self, name: str, file: WeightsFile, conventions: Conventions, config: hub.Config
    ) -> Backbone:
        self._refuse_arguments(name)
        weights = file.find(_VIT_NAMES)
        model = build_vit(name, to_timm_layout(weights), conventions)
        # Weights that lack their last blocks look like a whole, shallower model.
        depth = config.get("num_hidden_layers")
        if depth not in (None, len(model.blocks)):
            raise InputError(
                f'The weights in "{name}" do not fit its config.json: they have '
                f"{len(model.blocks)} blocks, not {depth}. Use the files of one model."
            )
        backbone = Backbone(name, model, as_built(model, conventions), None, file.has_student)
        # DINO and DINOv2 were trained at several sizes, and a lone file is read as theirs are.
        if config.get("model_type") == "vit" or IMAGE_SIZE % model.patch_embed.patch_size[0]:
            backbone = replace(backbone, default_size=model.patch_embed.img_size[0])
        return self._sized(backbone, has_mask_token="mask_token" in weights)

    def _of_architecture(self, name: str, file: WeightsFile) -> Backbone:
        request = replace(self, settings=re.sub("@architecture=[^@]*", "", self.settings))
        if folder := _local_architecture(name):
            return request.from_folder(folder, file)
        return request.from_name(ALIASES.get(name, name), file)

    def _timm(
        self,
        source: str,
        name: str,
        arguments: dict[str, Any],
        file: WeightsFile | None,
        input_size: list[int] | None = None,
    ) -> Backbone:
        found = load_timm(
            source,
            name,
            arguments | self._arguments(),
            self.image_size,
            file,
            whole=self.whole,
            random=self.weights == RANDOM,
            input_size=input_size,
            revision=self.revision,
        )
        return self._sized(found)

    def _built_in(self, name: str, file: WeightsFile | None) -> Backbone:
        self._refuse_arguments(name)
        architecture, size, weights = BUILT_IN[name], self.image_size or IMAGE_SIZE, None
        model = build_module(name, architecture, size)
        is_alexnet = architecture["type"] == "alexnet"
        if file:
            weights = file.find(model.state_dict())
        elif is_alexnet and self.weights is None:
            weights = _download_alexnet()
        elif self.weights is None and not self.whole:
            raise InputError(
                f"{name} has no pretrained weights, so only `dg` can use it, by training all of it."
            )
        if weights is not None:
            weights = {k: v for k, v in weights.items() if not k.startswith("classifier.6.")}
            model = build_module(name, architecture, size, weights)
        pixels = Conventions() if is_alexnet else Conventions(mean=(0.0,) * 3, std=(1.0,) * 3)
        return Backbone(name, model, pixels, architecture)

    def _sized(self, backbone: Backbone, has_mask_token: bool = False) -> Backbone:
        """With the way of resizing positions that suits the weights, whatever file held them."""
        if not backbone.is_plain_vit:
            return backbone
        model: Any = backbone.model
        if self._size(backbone) < min(model.patch_embed.img_size[0], ANTIALIAS_BELOW):
            return backbone.antialiased(True)
        return backbone.antialiased(False) if is_dinov2(model, has_mask_token) else backbone

    def _size(self, backbone: Backbone) -> int:
        return self.image_size or backbone.default_size

    def _file(self, path: Path | None = None) -> WeightsFile | None:
        if path is None and self.weights not in (None, RANDOM):
            path = Path(str(self.weights)).expanduser()
            if not path.is_file():
                raise InputError(f'--weights takes a file or "{RANDOM}", but {path} is not a file.')
        return WeightsFile.read(path, str(self._given().get("part", ""))) if path else None

    def _weights_in(self, source: hub.Source, *names: str) -> WeightsFile:
        return WeightsFile.read(
            hub.find_weights(source, *names), str(self._given().get("part", ""))
        )

    def _given(self) -> dict[str, Any]:
        given: dict[str, Any] = dict(_SETTING.findall(self.settings))
        for key, text in given.items():
            with suppress(ValueError):  # What is not a number, a list or the like is text.
                given[key] = json.loads(text.lower() if text in ("True", "False") else text)
        return given

    def _arguments(self) -> dict[str, Any]:
        """The settings that are meant for timm."""
        return {key: value for key, value in self._given().items() if key not in _OWN_SETTINGS}

    def _refuse_arguments(self, source: object) -> None:
        if arguments := self._arguments():
            raise InputError(
                f'"{min(arguments)}" would be passed to timm, which does not build "{source}". '
                "Leave it out, or add @architecture= and the name of a timm model."
            )


def _download_alexnet() -> dict[str, torch.Tensor]:
    try:
        weights = torchvision.models.AlexNet_Weights.IMAGENET1K_V1
        return dict(weights.get_state_dict(progress=False, check_hash=True, weights_only=True))
    except Exception as error:
        raise InputError(
            "Cannot download torchvision's AlexNet. Check the network, or give its file as "
            f"--weights. ({type(error).__name__})"
        ) from error
