"""From pixels to a ViT's input tokens.

Shapes: B images, T tokens, D channels.
"""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import resample_abs_pos_embed
from torch import Tensor

from fsl_wfrm.backbones.adaptation import Weights
from fsl_wfrm.backbones.backbone import MAX_IMAGE_SIZE, Backbone
from fsl_wfrm.errors import InputError, require_integer

_NAMES = ("patch_embed.", "cls_token", "reg_token", "pos_embed", "norm_pre.")


def edits_embedding(edits: Weights) -> bool:
    return any(name.startswith(_NAMES) for name in edits)


def require_whole_patches(backbone: Backbone, image_size: int) -> None:
    model: Any = backbone.model
    patch = model.patch_embed.patch_size[0]
    require_integer("--image-size", image_size, patch, MAX_IMAGE_SIZE)
    if image_size % patch:
        below = image_size - image_size % patch
        raise InputError(
            f'--image-size must be a multiple of the patch size of "{backbone.name}", which is '
            f"{patch}. Use {below} or {below + patch}."
        )


class Embedding:
    def __init__(
        self,
        backbone: Backbone,
        weights: Weights,
        image_size: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        model: Any = backbone.model
        self.patch_size: int = model.patch_embed.patch_size[0]
        require_whole_patches(backbone, image_size)
        self.device, self.dtype, conventions = device, dtype, backbone.conventions
        self.leading: int = model.num_prefix_tokens
        """How many class and register tokens come before the patches."""
        self._grid, self._old_grid = image_size // self.patch_size, model.patch_embed.grid_size[0]
        self.token_count = self.leading + self._grid**2
        self._placed = 0 if model.no_embed_class else self.leading
        self._antialias, self._eps = conventions.antialias_positions, conventions.norm_eps
        own = {name: value for name, value in weights.items() if name.startswith(_NAMES)}
        self._weights = {name: value.to(device, dtype) for name, value in own.items()}
        self._positions = self._resized(own["pos_embed"][:, self._placed :]).to(device, dtype)

    def __call__(self, pixels: Tensor, edits: Weights) -> Tensor:
        """[B, T, D], from normalised pixels. `edits` must be folded."""
        weights, grid, patch = self._weights | dict(edits), self._grid, self.patch_size
        # A product in place of a convolution, which cuDNN would round to TF32.
        patches = pixels.reshape(-1, 3, grid, patch, grid, patch)
        patches = patches.permute(0, 2, 4, 1, 3, 5).reshape(-1, grid * grid, 3 * patch * patch)
        kernel = weights["patch_embed.proj.weight"].flatten(1)
        tokens = F.linear(patches, kernel, weights.get("patch_embed.proj.bias"))

        leading = torch.cat([weights[n] for n in ("cls_token", "reg_token") if n in weights], dim=1)
        table, positions = weights["pos_embed"], self._positions
        if self._placed:
            leading = leading + table[:, : self._placed]
        if "pos_embed" in edits:
            positions = self._resizing @ table[0, self._placed :]
        tokens = torch.cat([leading.expand(tokens.shape[0], -1, -1), tokens + positions], dim=1)
        if "norm_pre.weight" not in weights:
            return tokens
        gain, bias = weights["norm_pre.weight"], weights.get("norm_pre.bias")
        return F.layer_norm(tokens, gain.shape, gain, bias, self._eps)

    @cached_property
    def _resizing(self) -> Tensor:
        """The resizing of positions as a matrix: interpolation's own gradient varies on a GPU."""
        return self._resized(torch.eye(self._old_grid**2)[None]).to(self.device, self.dtype)

    def _resized(self, positions: Tensor) -> Tensor:
        resized: Tensor = resample_abs_pos_embed(
            positions,
            new_size=[self._grid] * 2,
            old_size=[self._old_grid] * 2,
            num_prefix_tokens=0,
            antialias=self._antialias,
        )
        return resized[0]
