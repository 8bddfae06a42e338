"""The fast pass: a frozen plain ViT, run functionally with an episode's tensors.

Shapes: B images, T tokens, D channels, L blocks, H heads, N prefixes.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.backbones.adaptation import UNADAPTED, Adaptation, Weights, layer_of
from fsl_wfrm.backbones.backbone import Backbone
from fsl_wfrm.backbones.block import BlockDesign, block, norm, project
from fsl_wfrm.backbones.compiled import CompiledBlock
from fsl_wfrm.backbones.embedding import Embedding, edits_embedding
from fsl_wfrm.backbones.encoder import Encoder, Halves, Tokens
from fsl_wfrm.backbones.kernels import Kernels, choose_kernels
from fsl_wfrm.backbones.plainvit import unsupported
from fsl_wfrm.errors import InputError, require_integer

BLOCK_LAYERS = ("norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2")
_BRANCH_ENDS = {"attn.proj": "ls1", "mlp.fc2": "ls2"}

_Layers = dict[str, tuple[Tensor, Any]]
"""Each layer's weight and its bias, if it has one, cast and with LayerScale folded in."""


class ViTEncoder(Encoder):
    """The residual stream stays in `stream_dtype`, whatever the products' precision."""

    def __init__(
        self,
        backbone: Backbone,
        image_size: int,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        kernels: Kernels | None = None,
        edits: Weights | None = None,
    ) -> None:
        if reason := unsupported(backbone.model):
            raise InputError(f'"{backbone.name}" is not a plain ViT: {reason}.')
        super().__init__(backbone, image_size, device, dtype, edits)
        model: Any = backbone.model
        self.embedding = Embedding(
            backbone, self._stored, image_size, self.device, self.stream_dtype
        )
        self.token_count = self.embedding.token_count
        self.kernels = kernels or choose_kernels(self.device, dtype)
        self.width = model.embed_dim
        self.depth = len(model.blocks)
        self.heads = model.blocks[0].attn.num_heads
        self.hidden_width: int = model.blocks[0].mlp.fc1.out_features

        first = model.blocks[0]
        self._design = BlockDesign(self.heads, first.norm1.eps, first.mlp.act, self.kernels)
        self._block: Callable[..., Tensor] = block
        self._last_eps = model.norm.eps
        names = [f"blocks.{index}.{part}" for index in range(self.depth) for part in BLOCK_LAYERS]
        self._layers = {name: self._prepare(name, self._stored) for name in ("norm", *names)}
        self._ends = [name for name in names if name.endswith(tuple(_BRANCH_ENDS))]
        self._biases = self._branch_biases(self._layers)

    def compile(self) -> None:
        if self._block is block:
            self._block = CompiledBlock()

    @property
    def is_compiled(self) -> bool:
        return isinstance(self._block, CompiledBlock) and not self._block.failed

    def check(self, adaptation: Adaptation) -> None:
        super().check(adaptation)
        require_integer("class_tokens", adaptation.class_tokens, 1, self.depth)
        count = 0 if adaptation.prefixes is None else adaptation.prefixes.shape[-2:][0]
        shapes = {
            "prefixes": [self.depth, 2, self.heads, count, self.width // self.heads],
            "offsets": [self.depth, 2, self.width],
        }
        for name, tensor in adaptation.tensors().items():
            if name in shapes and list(tensor.shape) != shapes[name]:
                raise InputError(f"The {name} need shape {shapes[name]}, not {list(tensor.shape)}.")

    def encode(self, images: Tensor, adaptation: Adaptation = UNADAPTED) -> Tensor:
        adaptation = self.folded(adaptation)
        return self.features(self.embed(images, adaptation), adaptation)

    def by_depth(self, images: Tensor, depths: Collection[int]) -> tuple[Tensor, dict[int, Tokens]]:
        _, feature, tokens = self._unadapted(images, depths, fork=0)
        return feature, tokens

    def both_passes(
        self, images: Tensor, depths: Collection[int], adaptation: Adaptation
    ) -> tuple[Tensor, Tensor, dict[int, Tokens]]:
        if edits_embedding(adaptation.edits):
            return super().both_passes(images, depths, adaptation)
        fork = self.untouched_blocks(adaptation)
        shared, feature, tokens = self._unadapted(images, depths, fork)
        return self.features(shared, adaptation, fork), feature, tokens

    def halves(self, adaptation: Adaptation) -> Halves | None:
        if edits_embedding(adaptation.edits):
            return None
        first = self.untouched_blocks(adaptation)
        return (
            lambda images: self.advance(self.embed(images), first),
            lambda tokens, current: self.features(tokens, current, first),
        )

    def embed(self, images: Tensor, adaptation: Adaptation = UNADAPTED) -> Tensor:
        """[B, T, D] input tokens."""
        return self.embedding(self.normalise(images), self.folded(adaptation).edits)

    def advance(self, tokens: Tensor, blocks: int) -> Tensor:
        """[B, T, D]: input tokens after the first few unadapted blocks."""
        outputs = self._run(tokens, UNADAPTED, self._layers, 0)
        return next(islice(outputs, blocks - 1, None)) if blocks else tokens

    def features(
        self, tokens: Tensor, adaptation: Adaptation = UNADAPTED, start: int = 0
    ) -> Tensor:
        """[B, D × class tokens], after the final LayerNorm. `tokens` enter at block `start`."""

        def forward(current: Adaptation) -> Tensor:
            layers = self._edited(current.edits)
            outputs = self._run(tokens, current, layers, start)
            wanted = islice(outputs, self.depth - start - current.class_tokens, None)
            normed = [self._last_norm(layers, x[:, 0]) for x in wanted]
            return normed[0] if len(normed) == 1 else torch.cat(normed, dim=1)

        return self._scaled(forward, tokens, self.folded(adaptation))

    def attended_patches(self, tokens: Tensor) -> Tensor:
        """[B, D]: the input patch tokens, averaged by the last block's class attention."""
        last, first_patch = _block_weights(self._layers, self.depth - 1), self.embedding.leading
        normed = norm(self.advance(tokens, self.depth - 1), last, "norm1", self._design.eps)
        query, keys, _ = project(normed[:, :1], normed[:, first_patch:], last, self._design)
        logits = query.to(self.stream_dtype) @ keys.to(self.stream_dtype).mT
        weights: Tensor = (logits * query.shape[-1] ** -0.5).softmax(dim=-1).mean(dim=1)
        return (weights @ tokens[:, first_patch:])[:, 0]

    def untouched_blocks(self, adaptation: Adaptation) -> int:
        """How many first blocks neither adapt nor give the feature a class token."""
        names = [name for name in adaptation.tensors() if layer_of(name) != "norm"]
        touched = [int(name.split(".")[1]) if name.startswith("blocks.") else 0 for name in names]
        return min([self.depth - adaptation.class_tokens, *touched])

    def graph_bytes(self, adaptation: Adaptation) -> int:
        tokens, size = self.token_count, self.dtype.itemsize
        keys = tokens + (0 if adaptation.prefixes is None else adaptation.prefixes.size(3))
        stream = tokens * self.width * self.stream_dtype.itemsize
        keys_values = 2 * keys * self.width * size
        rest = tokens * (2 * self.width + self.hidden_width) * size
        scores = self.kernels.score_bytes * self.heads * tokens * keys
        blocks = self.depth - (self.untouched_blocks(adaptation) if adaptation.edits else 0)
        # A matrix's gradient needs that layer's inputs.
        matrices = [t for t in self.folded(adaptation).edits.values() if t.ndim in (2, 4)]
        inputs: int = tokens * size * sum(matrix[0].numel() for matrix in matrices)
        return (blocks - 1) * (stream + rest + scores) + blocks * (stream + keys_values) + inputs

    def _unadapted(
        self, images: Tensor, depths: Collection[int], fork: int
    ) -> tuple[Tensor, Tensor, dict[int, Tokens]]:
        """The residual stream after `fork` blocks, then what `by_depth` gives."""
        x = shared = self.embed(images)
        found: dict[int, Tokens] = {}
        outputs = self._run(x, UNADAPTED, self._layers, 0, whole=self.depth in depths)
        for depth in range(self.depth + 1):
            x = next(outputs) if depth else x
            if depth == fork:
                shared = x
            if depth in depths:
                normed = self._last_norm(self._layers, x)
                found[depth] = normed[:, 0], normed[:, self.embedding.leading :]
        return shared, self._last_norm(self._layers, x[:, 0]), found

    def _run(
        self, x: Tensor, adaptation: Adaptation, layers: _Layers, start: int, whole: bool = False
    ) -> Iterator[Tensor]:
        """The residual stream after each block. With `whole`, the last gives every token too."""
        biases = self._biases
        if any(layers[name][1] is not self._layers[name][1] for name in self._ends):
            biases = self._branch_biases(layers)
        if adaptation.offsets is not None:
            biases = biases + adaptation.offsets.flatten(0, 1)
        shifts = biases.unbind()
        prefixes: Sequence[Tensor | None] = [None] * self.depth
        if adaptation.prefixes is not None:
            prefixes = adaptation.prefixes.to(self.dtype).contiguous().unbind()

        for index in range(start, self.depth):
            weights = _block_weights(layers, index)
            weights["attn.proj.bias"], weights["mlp.fc2.bias"] = shifts[2 * index : 2 * index + 2]
            class_only = index == self.depth - 1 and not whole
            x = self._block(x, weights, prefixes[index], self._design, class_only)
            yield x

    def _last_norm(self, layers: _Layers, x: Tensor) -> Tensor:
        return F.layer_norm(x, (self.width,), *layers["norm"], self._last_eps)

    def _edited(self, edits: Weights) -> _Layers:
        if not edits:
            return self._layers
        weights, touched = {**self.weights, **edits}, set(map(layer_of, edits))
        return {
            name: self._prepare(name, weights) if {name, _layer_scale(name)} & touched else layer
            for name, layer in self._layers.items()
        }

    def _prepare(self, name: str, weights: Weights) -> tuple[Tensor, Tensor | None]:
        weight, bias = self._stream(weights[f"{name}.weight"]), weights.get(f"{name}.bias")
        bias = None if bias is None else self._stream(bias)
        if weight.ndim == 1:
            return weight, bias
        if not (layer_scale := _layer_scale(name)):
            return weight.to(self.dtype), None if bias is None else bias.to(self.dtype)
        # The bias that ends a branch travels with the offsets, in the stream's precision.
        bias = weight.new_zeros(self.width) if bias is None else bias
        if (gamma := weights.get(f"{layer_scale}.gamma")) is not None:
            weight, bias = weight * self._stream(gamma)[:, None], bias * self._stream(gamma)
        return weight.to(self.dtype), bias

    def _branch_biases(self, layers: _Layers) -> Tensor:
        return torch.stack([layers[name][1] for name in self._ends])


def _layer_scale(layer: str) -> str:
    """The name of the LayerScale after a layer that ends a branch, and otherwise nothing."""
    ends = (end for end in _BRANCH_ENDS if layer.endswith(end))
    return next((layer.removesuffix(end) + _BRANCH_ENDS[end] for end in ends), "")


def _block_weights(layers: _Layers, index: int) -> dict[str, Tensor]:
    return {
        f"{part}.{kind}": tensor
        for part in BLOCK_LAYERS
        for kind, tensor in zip(("weight", "bias"), layers[f"blocks.{index}.{part}"], strict=True)
        if tensor is not None
    }
