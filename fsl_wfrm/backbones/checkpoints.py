"""Reading weight files, finding the backbone in them, and renaming a ViT's tensors to timm's."""

import argparse
import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from fsl_wfrm.backbones.adaptation import Weights
from fsl_wfrm.backbones.hub import shards_of
from fsl_wfrm.errors import InputError, first_line

# Of several copies of a backbone, name by name from the outside in. eTT and WFRM read DINO's
# student, not its teacher.
_PREFERRED = ("student", "module", "backbone", "vit", "dinov2", "teacher", "state_dict", "model")
# Heads, text towers, and what only pretraining needs.
_UNUSED = re.compile(
    r"(\w*head\w*|\w*classifier|pooler|decoder\w*|text_\w+|visual_projection|logit_\w+)(\.|$)"
    r"|AuxLogits\.|.*(mask_token|masked_embed|num_batches_tracked|position_ids|relative_position_index)$"
)
_RENAMES = (
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.", ""),
    (r"^layernorm\.", "norm."),
    (r"^(encoder\.layer|layers)\.", "blocks."),
    (r"\.attention\.q_proj", ".attn.query"),
    (r"\.attention\.k_proj", ".attn.key"),
    (r"\.attention\.v_proj", ".attn.value"),
    (r"\.attention\.o_proj", ".attn.proj"),
    (r"\.attention\.attention\.", ".attn."),
    (r"\.attention\.output\.dense", ".attn.proj"),
    (r"\.intermediate\.dense", ".mlp.fc1"),
    (r"\.output\.dense", ".mlp.fc2"),
    (r"\.layernorm_before", ".norm1"),
    (r"\.layernorm_after", ".norm2"),
    (r"\.layer_scale(\d)\.lambda1", r".ls\1.gamma"),
)


@dataclass(frozen=True)
class WeightsFile:
    """Every tensor of a safetensors or PyTorch file, or of the shards that an index lists.

    Nested names are joined by dots.
    """

    path: Path
    tensors: Weights
    metadata: dict[str, str]
    part: str = ""
    """A name that the wanted copy of the backbone lies under, such as "teacher"."""

    @classmethod
    def read(cls, path: Path, part: str = "") -> Self:
        if shards := shards_of(path):
            parts = [cls.read(path.parent / shard).tensors for shard in shards]
            return cls(path, {k: v for tensors in parts for k, v in tensors.items()}, {}, part)
        try:
            with path.open("rb") as file:
                is_safetensors = file.read(9)[8:] == b"{"
            if is_safetensors:
                with safe_open(path, framework="pt") as opened:
                    content: object = {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
                    metadata = opened.metadata() or {}
            else:
                content, metadata = _unpickle(path), {}
        except Exception as error:  # A damaged pickle can raise anything.
            if blocked := re.search(r"GLOBAL (\S+)", str(error)):
                raise InputError(
                    f"{path} holds a Python object ({blocked[1]}) that is not safe to load. "
                    "Save its weights alone, as safetensors."
                ) from error
            raise InputError(
                f"{path} is damaged or is not a weights file. Download it again, or give a "
                f".safetensors or .pth file. ({type(error).__name__}: {first_line(error)[:120]})"
            ) from error
        if not isinstance(content, Mapping):
            raise InputError(f"{path} holds no named weights. Save the model's state_dict().")
        return cls(path, dict(_flatten(content)), metadata, part)

    @property
    def has_student(self) -> bool:
        """Whether this is the student of a checkpoint such as DINO's."""
        is_nested = any(key.startswith("student.") for key in self.tensors)
        return is_nested and self.part in ("", "student")

    def find(self, names: Iterable[str]) -> dict[str, Tensor]:
        """The tensors under whichever prefix the most of these names have, without that prefix."""
        wanted, counts = set(names), Counter[str]()
        for key in self.tensors:
            starts = (0, *(dot.end() for dot in re.finditer(r"\.", key)))
            counts.update([key[:start] for start in starts if key[start:] in wanted][:1])
        most = max(counts.values(), default=0)
        found = [prefix for prefix, count in counts.items() if count == most] or [""]
        named = [prefix for prefix in found if not self.part or f".{self.part}." in f".{prefix}"]
        chosen = [prefix for prefix in named if _rank(prefix) == min(map(_rank, named))]
        if len(chosen) != 1:
            places = ", ".join(prefix[:-1] or "no name" for prefix in found)
            raise InputError(
                f"{self.path} holds the backbone under: {places}. Choose one that has a name, as "
                f"in {self.path.name}@part={found[-1][:-1] or 'NAME'}."
            )
        within = tuple(prefix for prefix in found if len(prefix) > len(chosen[0]))
        inside = (k for k in self.tensors if k.startswith(chosen[0]) and not k.startswith(within))
        # Copies, because safetensors maps the file, which may later change or go.
        weights = {key.removeprefix(chosen[0]): self.tensors[key].clone() for key in inside}
        if "cls_token" in weights and "blocks.0.0.attn.qkv.weight" in weights:
            # DINOv2 trains with its blocks in chunks, inside which each keeps its own number.
            return {re.sub(r"^blocks\.\d+\.", "blocks.", k): v for k, v in weights.items()}
        return weights


def _rank(prefix: str) -> list[int]:
    names = prefix.split(".")[:-1]
    return [_PREFERRED.index(name) if name in _PREFERRED else len(_PREFERRED) for name in names]


def _flatten(content: Mapping[object, object], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor):
            # The wrappers of torch.compile, FSDP and checkpointing may lie at any depth.
            yield re.sub(r"\b_(orig_mod|\w+_wrapped_module)\.", "", f"{prefix}{key}"), value


def require_fit(
    name: str, model: str, missing: Iterable[str], extra: Iterable[str], others: Iterable[str] = ()
) -> None:
    """Refuse weights that lack a tensor of `model`, or that hold one for which it has no place."""
    problems = [f"{key} is missing" for key in missing if not key.endswith("mask_token")]
    problems += [f"{key} has no place" for key in sorted(extra) if not _UNUSED.match(key)]
    if problems := [*problems, *others]:
        more = f" (and {len(problems) - 3} more)" if len(problems) > 3 else ""
        raise InputError(
            f'The weights in "{name}" do not fit {model}: {"; ".join(problems[:3])}{more}. Give '
            "the complete weights of one model. If it is another, name it as in "
            "FILE@architecture=resnet18, with any of timm's arguments as in @init_values=1e-5."
        )


def to_timm_layout(weights: Weights) -> dict[str, Tensor]:
    """Rename Hugging Face's and DINOv2's tensors, drop heads, and convert to float32."""
    renamed = {}
    for key, tensor in weights.items():
        if not _UNUSED.match(key):
            for pattern, replacement in _RENAMES:
                key = re.sub(pattern, replacement, key)
            renamed[key] = tensor.float()

    for key in [key for key in renamed if ".attn.query." in key]:
        parts = [key.replace("query", part) for part in ("query", "key", "value")]
        if all(part in renamed for part in parts):
            renamed[key.replace("query", "qkv")] = torch.cat([renamed.pop(p) for p in parts])

    if {"register_tokens", "cls_token", "pos_embed"} <= renamed.keys():
        # Registers have no position, so timm folds the class token's position into the token.
        renamed["reg_token"] = renamed.pop("register_tokens")
        renamed["cls_token"] = renamed["cls_token"] + renamed["pos_embed"][:, :1]
        renamed["pos_embed"] = renamed["pos_embed"][:, 1:]
    return renamed


def require_finite(name: str, weights: Weights) -> None:
    for key, tensor in weights.items():
        if not tensor.isfinite().all():
            raise InputError(
                f'The weights in "{name}" are damaged: {key} is not finite. Use another copy.'
            )


def hash_weights(header: str, weights: Weights) -> str:
    """Stored runs and models hold these values, so the recipe can never change."""
    digest = hashlib.sha256(header.encode())
    for key, tensor in sorted(weights.items()):
        digest.update(f"{key} {list(tensor.shape)}".encode())
        digest.update(tensor.float().contiguous().numpy().data)
    return digest.hexdigest()


def hash_tensor(tensor: Tensor) -> str:
    return hash_weights("", {"": tensor.detach().flatten()})


def _unpickle(path: Path) -> object:
    # DINO saves its arguments, and its optimiser holds rates taken from NumPy schedules.
    scalar = np.float64(0).__reduce__()[0]
    allowed: list = [  # type: ignore[type-arg]
        argparse.Namespace,
        np.dtype,
        *(type(np.dtype(kind)) for kind in ("float64", "float32", "int64")),
        (scalar, "numpy.core.multiarray.scalar"),
        (scalar, "numpy._core.multiarray.scalar"),
    ]
    with torch.serialization.safe_globals(allowed), path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)
