"""A model as one safetensors file. docs/formats.md describes it."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from torch import Tensor

from fsl_wfrm.adapters.architecture import Conventions, build_vit
from fsl_wfrm.adapters.backbone import Backbone, load_backbone
from fsl_wfrm.adapters.readout import Readout
from fsl_wfrm.adapters.vit import Adaptation
from fsl_wfrm.atomic import replacing
from fsl_wfrm.deploy.model import Model
from fsl_wfrm.errors import InputError, first_line, require_format

FORMAT = "fsl-wfrm-model"
FORMAT_VERSION = 1


def require_replaceable(path: Path) -> None:
    """Only a model file, whole or damaged, may be written over: never weights or a store."""
    if not path.is_file() or not path.stat().st_size:
        return
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            ours = (file.metadata() or {}).get("format") == FORMAT
    except safetensors.SafetensorError:
        ours = path.suffix == ".safetensors"
    if not ours:
        raise InputError(f"{path} exists and is not an fsl-wfrm model. Choose another name.")


def save_model(model: Model, path: Path, *, embed_backbone: bool = False) -> None:
    require_replaceable(path)
    backbone, readout = model.backbone, model.readout
    tensors = {f"adaptation.{name}": value for name, value in model.adaptation.tensors().items()}
    tensors["readout.prototypes"] = readout.prototypes
    if readout.projection is not None:
        tensors["readout.projection"] = readout.projection
    if embed_backbone:
        tensors |= {f"backbone.{key}": value for key, value in backbone.model.state_dict().items()}
    tensors = {key: value.contiguous() for key, value in tensors.items()}

    local = Path(backbone.name).is_absolute()  # A path that is not needed is not given away.
    conventions = asdict(backbone.conventions)
    del conventions["mean"], conventions["std"]
    description = json.dumps(
        {
            "classes": model.classes,
            "preprocessing": model.preprocessing(),
            "backbone": {
                "name": Path(backbone.name).name if embed_backbone and local else backbone.name,
                "fingerprint": backbone.fingerprint(),
                "conventions": conventions,
            },
            "logit_scale": readout.scale,
            "training": model.training,
        }
    )
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "model": description,
        "checksum": _checksum(description, tensors),
    }
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(tensors, metadata))


@dataclass(frozen=True)
class ModelFile:
    """A file's checked content, before any backbone is fetched."""

    path: Path
    format_version: int
    description: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.is_file():
            problem = "is a folder" if path.exists() else "does not exist"
            raise InputError(f"The model {path} {problem}. Give the --out file of `fit`.")
        try:
            with safetensors.safe_open(path, framework="pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != FORMAT:
                    raise InputError(
                        f"{path} is not an fsl-wfrm model. Give the --out file of `fit`."
                    )
                version = metadata.get("format_version", "")
                require_format(path, int(version) if version.isdecimal() else None, FORMAT_VERSION)
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            if metadata["checksum"] != _checksum(metadata["model"], tensors):
                raise ValueError("its checksum does not match")
            return cls(path, int(version), json.loads(metadata["model"]), tensors)
        except (InputError, PermissionError):
            raise
        except Exception as error:
            raise InputError(
                f"{path} is damaged, or is not an fsl-wfrm model. Copy it again, or fit it again. "
                f"({first_line(error)})"
            ) from error

    def group(self, name: str) -> dict[str, Tensor]:
        prefix = f"{name}."
        return {k.removeprefix(prefix): v for k, v in self.tensors.items() if k.startswith(prefix)}

    def model(self, backbone: str | os.PathLike[str] | None = None) -> Model:
        """The model, on its own backbone. `backbone` says where that is now, if it has moved."""
        readout = self.group("readout")
        return Model(
            backbone=self._backbone(backbone),
            image_size=self.description["preprocessing"]["image_size"],
            adaptation=Adaptation(**self.group("adaptation")),
            readout=Readout(
                readout["prototypes"], readout.get("projection"), self.description["logit_scale"]
            ),
            classes=tuple(self.description["classes"]),
            training=self.description["training"],
        )

    def _backbone(self, source: str | os.PathLike[str] | None) -> Backbone:
        stored, pixels = self.description["backbone"], self.description["preprocessing"]
        conventions = Conventions(
            **stored["conventions"], mean=tuple(pixels["mean"]), std=tuple(pixels["std"])
        )
        name, weights = stored["name"], self.group("backbone")
        if source is not None or not weights:
            try:
                found = load_backbone(name if source is None else source)
            except InputError as error:
                raise InputError(
                    f'{self.path} needs its backbone, "{name}". Say where that is with --backbone, '
                    f"or fit with --embed-backbone. {error}"
                ) from error
            name, weights = found.name, found.model.state_dict()
            fingerprint = replace(found, conventions=conventions).fingerprint()
            if fingerprint != stored["fingerprint"]:
                raise InputError(
                    f'{self.path} was fitted on a different backbone: "{stored["name"]}" with '
                    f'fingerprint {stored["fingerprint"][:12]}, but "{name}" has '
                    f"{fingerprint[:12]}. Give the original with --backbone, or fit again."
                )
        # Only the weights come from elsewhere. How they are used is in the file.
        model = build_vit(name, weights, conventions)
        return Backbone(name, model.eval().requires_grad_(False), conventions)


def _checksum(description: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(description.encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.numpy().data)
    return digest.hexdigest()
