"""A model as one safetensors file. docs/formats.md describes it."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from fsl_wfrm.backbones import Backbone, load_backbone
from fsl_wfrm.backbones.adaptation import Adaptation, layer_of, renamed
from fsl_wfrm.backbones.checkpoints import hash_tensor
from fsl_wfrm.backbones.from_transformers import saved_weights
from fsl_wfrm.backbones.modules import build_module
from fsl_wfrm.backbones.plainvit import Conventions, build_vit
from fsl_wfrm.backbones.routes import find_sources, hide_paths
from fsl_wfrm.errors import InputError, first_line, require_format
from fsl_wfrm.images.options import Decoding
from fsl_wfrm.model.calibration import Calibration
from fsl_wfrm.model.migrations import taps_of, upgrade
from fsl_wfrm.model.model import KeptImages, Model
from fsl_wfrm.model.onnxmodel import is_onnx
from fsl_wfrm.model.readout import CacheReadout, CosineReadout, LinearReadout, Readout
from fsl_wfrm.runtime.arguments import StrPath
from fsl_wfrm.runtime.atomic import replacing

FORMAT = "fsl-wfrm-model"
FORMAT_VERSION = 6


def save_model(model: Model, path: Path, *, embed_backbone: bool = False) -> None:
    backbone, adaptation, readout = model.backbone, model.adaptation, model.readout
    if readout is not None and type(readout) not in (CosineReadout, LinearReadout, CacheReadout):
        raise InputError(
            f"A model file cannot hold a {type(readout).__name__}. Export the model instead, or "
            "have its head give a CosineReadout or a LinearReadout."
        )
    groups = {"adaptation": adaptation.tensors(), "readout": readout.tensors() if readout else {}}
    is_trained = model.is_from_dg and not backbone.is_plain_vit  # Its weights exist nowhere else.
    if embed_backbone or is_trained:
        groups["backbone"] = _lasting_weights(backbone)
    if model.calibration:
        groups["calibration"] = vars(model.calibration)
    if kept := model.kept:
        groups["kept"] = {"pixels": kept.pixels, "labels": kept.labels}
    description = {
        "classes": model.classes,
        "preprocessing": model.preprocessing(),
        "decoding": model.decoding.stored(),
        "backbone": _describe_backbone(backbone, adaptation, path.parent, "backbone" in groups),
        "class_tokens": int(adaptation.class_tokens),
        "taps": model.taps,
        "logit_scale": float(readout.scale) if isinstance(readout, CosineReadout) else None,
        "training": model.training,
        "seen": model.seen,
        "kept": kept and {"names": kept.names, "groups": kept.groups, "flags": kept.flags},
    }
    tensors = {f"{group}.{k}": v for group, own in groups.items() for k, v in own.items()}
    _write(path, json.dumps(description), tensors)


def _is_from_transformers(backbone: Backbone) -> bool:
    return (backbone.architecture or {}).get("type") == "transformers"


def _lasting_weights(backbone: Backbone) -> dict[str, Tensor]:
    model = backbone.model
    weights = saved_weights(model) if _is_from_transformers(backbone) else model.state_dict()
    return {name: value.clone() for name, value in weights.items()}  # Some may share memory.


def _describe_backbone(
    backbone: Backbone, adaptation: Adaptation, folder: Path, embedded: bool
) -> dict[str, Any]:
    parts, conventions = hide_paths(backbone.name, folder), asdict(backbone.conventions)
    del conventions["mean"], conventions["std"]
    edited = {}
    if _is_from_transformers(backbone):  # It renames layers, which their weights then identify.
        weights = backbone.model.state_dict()
        names = {n if n in weights else f"{layer_of(n)}.weight" for n in adaptation.edits}
        edited = {name: hash_tensor(weights[name]) for name in sorted(names)}
    return {
        "name": "".join(part["text"] for part in parts),
        "source": None if embedded else parts,
        "commit": backbone.commit,
        "fingerprint": backbone.fingerprint(),
        "conventions": conventions,
        "architecture": backbone.architecture,
        "edited": edited,
    }


def _write(path: Path, description: str, tensors: dict[str, Tensor]) -> None:
    tensors = {key: value.contiguous() for key, value in tensors.items()}
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "model": description,
        "checksum": _checksum(description, tensors),
    }
    with replacing(path, "a model") as temporary:
        temporary.write_bytes(safetensors.torch.save(tensors, metadata))


@dataclass(frozen=True)
class ModelFile:
    """A file's checked content in the newest format, before any backbone is fetched."""

    path: Path
    format_version: int
    """That in which it was written."""
    description: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.is_file():
            problem = "is a folder" if path.exists() else "does not exist"
            raise InputError(f"The model {path} {problem}. Give the --out file of `fit`.")
        if is_onnx(path):
            raise InputError(f"{path} is an ONNX file. Give the model that it was exported from.")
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
            description, tensors = upgrade(int(version), json.loads(metadata["model"]), tensors)
            return cls(path, int(version), description, tensors)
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

    @property
    def is_from_dg(self) -> bool:
        return self.description["seen"] is not None

    @property
    def has_backbone(self) -> bool:
        return bool(self.group("backbone"))

    def model(self, backbone: StrPath | None = None) -> Model:
        """The model, on its own backbone. `backbone` says where that is now, if it has moved."""
        description, found = self.description, self._backbone(backbone)
        tensors, scale = self.group("readout"), description["logit_scale"]
        readout: Readout | None = None
        if scale is not None:
            readout = CosineReadout(tensors["prototypes"], tensors.get("projection"), scale)
        elif "keys" in tensors:
            readout = CacheReadout(**tensors)
        elif tensors:
            readout = LinearReadout(tensors["weight"], tensors.get("bias"))
        kept = None
        if about := description["kept"]:
            names, groups = tuple(about["names"]), tuple(about["groups"])
            kept = KeptImages(
                **self.group("kept"), names=names, flags=about["flags"], groups=groups
            )
        seen, calibration = description["seen"], self.group("calibration")
        return Model(
            backbone=found,
            image_size=description["preprocessing"]["image_size"],
            adaptation=Adaptation.of(self._learned(found), description["class_tokens"]),
            readout=readout,
            classes=tuple(description["classes"]),
            training=description["training"],
            taps=taps_of(description, found),
            seen=None if seen is None else tuple(map(tuple, seen)),
            kept=kept,
            calibration=Calibration(**calibration) if calibration else None,
            decoding=Decoding.of(**description["decoding"]),
        )

    def _backbone(self, source: StrPath | None) -> Backbone:
        stored, pixels = self.description["backbone"], self.description["preprocessing"]
        conventions = Conventions(
            **stored["conventions"], mean=tuple(pixels["mean"]), std=tuple(pixels["std"])
        )
        name, commit, architecture = stored["name"], stored["commit"], stored["architecture"]
        weights, size, text_tower = self.group("backbone"), pixels["image_size"], None
        if source is not None and self.is_from_dg and weights:
            raise InputError(f"{self.path} holds all its own weights. Leave out --backbone.")
        if source is not None or not weights:
            found = self._fetch_backbone(source, conventions)
            name, commit, weights = found.name, found.commit, found.model.state_dict()
            text_tower = found.text_tower
        # Only the weights come from elsewhere. How they are used is in the file.
        if architecture is None:
            module: torch.nn.Module = build_vit(name, weights, conventions)
        else:
            with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                module = build_module(name, architecture, size, weights)
        return Backbone(
            name, module, conventions, architecture, commit=commit, text_tower=text_tower
        )

    def _fetch_backbone(self, source: StrPath | None, conventions: Conventions) -> Backbone:
        """The first backbone that has the stored fingerprint, of those that the file leads to."""
        stored, size = self.description["backbone"], self.description["preprocessing"]["image_size"]
        name, architecture = stored["name"], stored["architecture"] or {}
        is_transformers = architecture.get("type") == "transformers"
        pooler_output = is_transformers and not architecture.get("mean_patch")
        names = find_sources(stored["source"], self.path.parent) if source is None else [source]
        # A repository's history can be rewritten, and a cache or a mirror may hold another commit.
        commits = dict.fromkeys([stored["commit"], None])
        label = f'"{name}" at commit {stored["commit"]}' if stored["commit"] else f'"{name}"'
        problem = (
            f"{self.path} needs its backbone, {label}. Say where that is with --backbone. "
            "`fit --embed-backbone` makes a model that needs none."
        )
        failure: InputError | None = None
        for own, commit in product(names, commits):
            try:
                found = load_backbone(own, size, commit=commit, pooler_output=pooler_output)
            except InputError as error:
                failure = InputError(f"{problem} {error}")
                continue
            fingerprint = replace(found, conventions=conventions).fingerprint()
            if fingerprint == stored["fingerprint"]:
                return found
            failure = InputError(
                f"{self.path} was fitted on a different backbone: {label} with fingerprint "
                f'{stored["fingerprint"][:12]}, but "{found.name}" has {fingerprint[:12]}. Give '
                "the original with --backbone, or fit again."
            )
        raise failure or InputError(problem)

    def _learned(self, backbone: Backbone) -> dict[str, Tensor]:
        """The adaptation's tensors, under the names that the backbone's layers have today."""
        learned, weights = self.group("adaptation"), backbone.model.state_dict()
        edited = self.description["backbone"]["edited"]
        if edited.keys() <= weights.keys():
            return learned
        names = {hash_tensor(value): name for name, value in weights.items()}
        moved = {
            old: names.get(digest, old) for old, digest in edited.items() if old not in weights
        }
        layers = {f"{layer_of(old)}.": f"{layer_of(new)}." for old, new in moved.items()}
        return renamed(learned, moved | layers)


def _checksum(description: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(description.encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.numpy().data)
    return digest.hexdigest()
