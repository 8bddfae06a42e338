"""The one forward pass: a frozen timm ViT, run functionally with an episode's tensors.

Shapes: B images, T tokens, D channels, L blocks, H heads, N prefixes.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from timm.layers import resample_abs_pos_embed
from torch import Tensor

from fsl_wfrm.adapters.architecture import require_supported
from fsl_wfrm.adapters.backbone import Backbone
from fsl_wfrm.adapters.kernels import Kernels, choose_kernels
from fsl_wfrm.errors import InputError, require_integer

MAX_IMAGE_SIZE = 2048


@dataclass(frozen=True)
class Adaptation:
    """Everything that an adapter changes in the forward pass."""

    prefixes: Tensor | None = None
    """[L, 2, H, N, D/H]: keys, then values, that join every image's own."""
    offsets: Tensor | None = None
    """[L, 2, D]: added to the residual stream with the attention branch, then with the MLP."""

    def tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: function(value) for name, value in self.tensors().items()})


UNADAPTED = Adaptation()


@dataclass(frozen=True)
class _Norm:
    weight: Tensor
    bias: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


@dataclass(frozen=True)
class _Block:
    """One block's weights, cast once, with LayerScale folded into the layer before it."""

    norm1: _Norm
    query: tuple[Tensor, Tensor | None]
    key_value: tuple[Tensor, Tensor | None]
    projection: Tensor
    norm2: _Norm
    expand: tuple[Tensor, Tensor | None]
    activation: Callable[[Tensor], Tensor]
    contract: Tensor


class Encoder:
    """A backbone made ready for one image size, device and precision.

    `dtype` is that of the matrix products. The residual stream and the features stay in
    `stream_dtype`, which is at least float32.
    """

    def __init__(
        self,
        backbone: Backbone,
        image_size: int,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        kernels: Kernels | None = None,
    ) -> None:
        require_supported(backbone.name, backbone.model)
        model: Any = backbone.model
        self.patch_size: int = model.patch_embed.patch_size[0]
        require_integer("--image-size", image_size, self.patch_size, MAX_IMAGE_SIZE)
        if image_size % self.patch_size:
            below = image_size - image_size % self.patch_size
            raise InputError(
                f'--image-size must be a multiple of the patch size of "{backbone.name}", which is '
                f"{self.patch_size}. Use {below} or {below + self.patch_size}."
            )
        self.image_size = image_size
        self.device = torch.device(device)
        self.dtype = dtype
        self.stream_dtype = torch.promote_types(dtype, torch.float32)
        self.kernels = kernels or choose_kernels(self.device, dtype)
        self.width: int = model.embed_dim
        self.depth = len(model.blocks)
        self.heads: int = model.blocks[0].attn.num_heads
        self.hidden_width: int = model.blocks[0].mlp.fc1.out_features

        self._mean = self._stream(torch.tensor(backbone.conventions.mean, dtype=torch.float64))
        self._std = self._stream(torch.tensor(backbone.conventions.std, dtype=torch.float64))
        patches = model.patch_embed.proj
        self._patch_weight = self._stream(patches.weight).flatten(1)
        self._patch_bias = None if patches.bias is None else self._stream(patches.bias)
        self._leading, self._positions = self._place_tokens(backbone)
        self._input_norm = self._norm(model.norm_pre) if hasattr(model.norm_pre, "weight") else None
        self._blocks = [self._block(block) for block in model.blocks]
        # The biases that end each branch travel with the offsets, in the stream's precision.
        self._biases = torch.stack([self._branch_biases(block) for block in model.blocks])
        self._final_norm = self._norm(model.norm)
        self.token_count = len(self._leading) + len(self._positions)

    def embed(self, images: Tensor) -> Tensor:
        """[B, T, D] input tokens, from uint8 [B, size, size, 3] or normalised [B, 3, size, size].

        No adapter touches these, so an episode computes them once.
        """
        pixels = images.to(self.device).to(self.stream_dtype)
        if images.dtype == torch.uint8:
            pixels = ((pixels / 255 - self._mean) / self._std).permute(0, 3, 1, 2)
        # A product in place of a convolution, which cuDNN would round to TF32.
        grid, patch = self.image_size // self.patch_size, self.patch_size
        patches = pixels.reshape(-1, 3, grid, patch, grid, patch).permute(0, 2, 4, 1, 3, 5)
        patches = patches.reshape(-1, grid * grid, 3 * patch * patch)
        tokens = F.linear(patches, self._patch_weight, self._patch_bias) + self._positions
        tokens = torch.cat([self._leading.expand(tokens.shape[0], -1, -1), tokens], dim=1)
        return self._input_norm(tokens) if self._input_norm else tokens

    def features(self, tokens: Tensor, adaptation: Adaptation = UNADAPTED) -> Tensor:
        """[B, D]: the class token after the final LayerNorm."""
        return self._final_norm(self._run(tokens, adaptation, self.depth)[:, 0])

    def attended_patches(self, tokens: Tensor) -> Tensor:
        """[B, D]: the input patch tokens, averaged by the last block's class attention."""
        block, first_patch = self._blocks[-1], len(self._leading)
        normed = block.norm1(self._run(tokens, UNADAPTED, self.depth - 1)).to(self.dtype)
        query, keys, _ = self._project(block, normed[:, :1], normed[:, first_patch:])
        logits = query.to(self.stream_dtype) @ keys.to(self.stream_dtype).mT
        weights: Tensor = (logits * query.shape[-1] ** -0.5).softmax(dim=-1).mean(dim=1)
        return (weights @ tokens[:, first_patch:])[:, 0]

    def graph_bytes(self, adaptation: Adaptation) -> int:
        """The memory that one image's activations hold between the forward and backward pass."""
        keys = self.token_count + (
            0 if adaptation.prefixes is None else adaptation.prefixes.size(3)
        )
        stream = self.token_count * self.width * self.stream_dtype.itemsize
        keys_values = 2 * keys * self.width * self.dtype.itemsize
        rest = self.token_count * (2 * self.width + self.hidden_width) * self.dtype.itemsize
        scores = self.kernels.score_bytes * self.heads * self.token_count * keys
        return (self.depth - 1) * (stream + rest + scores) + self.depth * (stream + keys_values)

    def _run(self, x: Tensor, adaptation: Adaptation, depth: int) -> Tensor:
        linear = self.kernels.linear
        biases = self._biases if adaptation.offsets is None else self._biases + adaptation.offsets
        shifts = biases.flatten(0, 1).unbind()
        prefixes: tuple[Tensor, ...] = ()
        if adaptation.prefixes is not None:
            prefixes = adaptation.prefixes.to(self.dtype).flatten(0, 1).unbind()

        for index, block in enumerate(self._blocks[:depth]):
            normed = asking = block.norm1(x).to(self.dtype)
            if index == self.depth - 1:
                # Only the class token leaves the last block; the rest are just keys and values.
                x, asking = x[:, :1], normed[:, :1]
            query, keys, values = self._project(block, asking, normed)
            if prefixes:
                keys = _join(prefixes[2 * index], keys)
                values = _join(prefixes[2 * index + 1], values)
            mixed = self.kernels.attention(query, keys, values).transpose(1, 2).flatten(2)
            x = (x + linear(mixed, block.projection, None)).add_(shifts[2 * index])

            hidden = block.activation(linear(block.norm2(x).to(self.dtype), *block.expand))
            x = (x + linear(hidden, block.contract, None)).add_(shifts[2 * index + 1])
        return x

    def _project(
        self, block: _Block, asking: Tensor, answering: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries of `asking`, and keys and values of `answering`, each [B, H, tokens, D/H]."""
        query = self.kernels.linear(asking, *block.query).unflatten(-1, (self.heads, -1))
        key_value = self.kernels.linear(answering, *block.key_value)
        keys, values = key_value.unflatten(-1, (2, self.heads, -1)).unbind(2)
        return query.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2)

    def _stream(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.device, self.stream_dtype)

    def _norm(self, norm: Any) -> _Norm:
        return _Norm(self._stream(norm.weight), self._stream(norm.bias), norm.eps)

    def _place_tokens(self, backbone: Backbone) -> tuple[Tensor, Tensor]:
        """The class and register tokens, and the patch positions resized to our grid."""
        model: Any = backbone.model
        leading = [token for token in (model.cls_token, model.reg_token) if token is not None]
        tokens, positions = self._stream(torch.cat(leading, dim=1)[0]), model.pos_embed.detach()
        if not model.no_embed_class:
            tokens = tokens + self._stream(positions[0, : len(tokens)])
            positions = positions[:, len(tokens) :]
        positions = resample_abs_pos_embed(
            positions,
            new_size=[self.image_size // self.patch_size] * 2,
            old_size=list(model.patch_embed.grid_size),
            num_prefix_tokens=0,
            antialias=backbone.conventions.antialias_positions,
        )
        return tokens, self._stream(positions[0])

    def _scaled(self, tensor: Tensor, layer_scale: Any) -> Tensor:
        """A branch's last weight or bias, with its output channels multiplied by LayerScale."""
        tensor = self._stream(tensor)
        if not hasattr(layer_scale, "gamma"):
            return tensor
        return tensor * self._stream(layer_scale.gamma).reshape(-1, *[1] * (tensor.ndim - 1))

    def _branch_biases(self, block: Any) -> Tensor:
        ends = ((block.attn.proj.bias, block.ls1), (block.mlp.fc2.bias, block.ls2))
        zero = torch.zeros(self.width)
        return torch.stack([self._scaled(zero if b is None else b, scale) for b, scale in ends])

    def _block(self, block: Any) -> _Block:
        def cast(layer: Any, rows: slice) -> tuple[Tensor, Tensor | None]:
            bias = None if layer.bias is None else self._stream(layer.bias[rows]).to(self.dtype)
            return self._stream(layer.weight[rows]).to(self.dtype), bias

        inner = block.attn.qkv.out_features // 3
        return _Block(
            norm1=self._norm(block.norm1),
            query=cast(block.attn.qkv, slice(inner)),
            key_value=cast(block.attn.qkv, slice(inner, None)),
            projection=self._scaled(block.attn.proj.weight, block.ls1).to(self.dtype),
            norm2=self._norm(block.norm2),
            expand=cast(block.mlp.fc1, slice(None)),
            activation=block.mlp.act,
            contract=self._scaled(block.mlp.fc2.weight, block.ls2).to(self.dtype),
        )


def _join(prefix: Tensor, own: Tensor) -> Tensor:
    """[H, N, D/H] shared keys or values, followed by each image's [B, H, T, D/H]."""
    return torch.cat([prefix.expand(own.shape[0], -1, -1, -1), own], dim=2)
