"""Pretrained weights, with all that is needed to use them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from torch import nn

from fsl_wfrm.backbones.checkpoints import WeightsFile, hash_tensor, hash_weights
from fsl_wfrm.backbones.hub import Config, Source
from fsl_wfrm.backbones.plainvit import Conventions
from fsl_wfrm.settings import IMAGE_SIZE

MAX_IMAGE_SIZE = 2048
ANTIALIAS_BELOW = 224
"""Shrunk for a smaller image without antialiasing, position embeddings turn into noise."""

Architecture = dict[str, Any]
"""JSON, from which a module can be built again. Its "type" is a key of `modules.BUILDERS`."""


def square_side(size: int | Sequence[int]) -> int:
    """From a side, or a shape that ends in a height and a width. Our images are always square."""
    height, width = (size, size) if isinstance(size, int) else size[-2:]
    return height if height == width else IMAGE_SIZE


@dataclass(frozen=True)
class TextTower:
    """Where one lies, with its tokenizer. `text.py` runs it."""

    source: Source
    config: Config
    weights: Path
    part: str = ""

    def read(self) -> WeightsFile:
        """Without the image tower's tensors."""
        file = WeightsFile.read(self.weights, self.part)
        own = {name: tensor for name, tensor in file.tensors.items() if "text_" in name}
        return replace(file, tensors=own)


@dataclass(frozen=True)
class Backbone:
    name: str
    model: nn.Module
    """Frozen, in float32 and on the CPU. Callers share it, so it is never changed."""
    conventions: Conventions
    architecture: Architecture | None = None
    """A plain ViT has none, since its weights and conventions say it all."""
    from_training_checkpoint: bool = False
    default_size: int = IMAGE_SIZE
    """Of its images, unless another is asked for. A model of a fixed size has its own."""
    commit: str | None = None
    """Of the Hub's repository that it came from."""
    text_tower: TextTower | None = None

    def __post_init__(self) -> None:
        self.model.eval().requires_grad_(False)

    @property
    def is_plain_vit(self) -> bool:
        return self.architecture is None

    def fingerprint(self) -> str:
        """SHA-256 of the weights and of how they are used, whatever file they came in.

        Stored runs and models hold this value, so its recipes can never change.
        """
        use, weights = self.conventions, self.model.state_dict()
        if self.architecture is None:
            header = f"{use.heads} {use.norm_eps} {use.activation} {use.antialias_positions}"
            return hash_weights(header, weights)
        # Libraries rename tensors between releases, and resize positions with varying rounding.
        kept = (v for name, v in weights.items() if "pos_" not in name and "position" not in name)
        digests = sorted(hash_tensor(tensor) for tensor in kept if tensor.is_floating_point())
        # Arguments such as timm's `global_pool` change the feature and leave the weights alone.
        arguments = sorted(self.architecture.get("arguments", {}).items())
        digests += [f"{key}={value}" for key, value in arguments if key != "img_size"]
        if self.architecture.get("mean_patch"):
            digests.append("mean_patch")
        return hash_weights(" ".join(digests), {})

    def antialiased(self, wanted: bool) -> Self:
        return replace(self, conventions=replace(self.conventions, antialias_positions=wanted))
