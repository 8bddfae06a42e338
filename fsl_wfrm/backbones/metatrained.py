"""The weights that `metatrain` writes, with all that is needed to use them, as one file."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch

from fsl_wfrm.backbones.adaptation import Weights
from fsl_wfrm.backbones.checkpoints import WeightsFile, hash_weights
from fsl_wfrm.backbones.plainvit import Conventions
from fsl_wfrm.errors import InputError, require_format

FORMAT = "fsl-wfrm-backbone"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class BackboneFile:
    weights: Weights
    conventions: Conventions
    training: dict[str, Any]
    """How it was made, as JSON."""

    def write(self, path: Path) -> None:
        text = json.dumps({"conventions": asdict(self.conventions), "training": self.training})
        metadata = {
            "format": FORMAT,
            "format_version": str(FORMAT_VERSION),
            "backbone": text,
            "checksum": hash_weights(text, self.weights),
        }
        weights = {name: value.contiguous() for name, value in self.weights.items()}
        path.write_bytes(safetensors.torch.save(weights, metadata))

    @classmethod
    def read(cls, path: Path) -> Self:
        file = WeightsFile.read(path)
        weights, metadata = file.tensors, file.metadata
        version, text = metadata.get("format_version", ""), metadata.get("backbone", "")
        require_format(path, int(version) if version.isdecimal() else None, FORMAT_VERSION)
        if metadata.get("checksum") != hash_weights(text, weights):
            raise InputError(f"{path} is damaged: its checksum does not match. Use another copy.")
        content = json.loads(text)
        stored = content["conventions"]
        conventions = Conventions(**stored | {key: tuple(stored[key]) for key in ("mean", "std")})
        # Copies, because safetensors maps the file, which may later change or go.
        return cls({k: v.clone() for k, v in weights.items()}, conventions, content["training"])
