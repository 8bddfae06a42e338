"""Any vision model, run through its own module with an episode's tensors swapped in."""

import math
import threading
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_wfrm.backbones.adaptation import UNADAPTED, Adaptation, Weights
from fsl_wfrm.backbones.backbone import Backbone
from fsl_wfrm.backbones.encoder import Encoder, Tokens
from fsl_wfrm.backbones.modules import explaining_size, pooled, run, shell
from fsl_wfrm.errors import InputError
from fsl_wfrm.runtime.devices import OVERFLOW

# Threads may share an encoder, and each swaps its tensors in for the length of a call.
_SWAPPING = threading.RLock()
_FINAL_NORMS = ("norm", "layernorm", "post_layernorm", "vision_model.post_layernorm")
_NOMINAL_PATCH = 16


class GenericEncoder(Encoder):
    """The module stays in evaluation mode, so batch normalisation uses its stored statistics."""

    def __init__(
        self,
        backbone: Backbone,
        image_size: int,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        edits: Weights | None = None,
    ) -> None:
        super().__init__(backbone, image_size, device, dtype, edits)
        self._module = shell(backbone.model)
        self._tensors = dict(self.weights) | {
            name: self._stream(value) if value.is_floating_point() else value.to(self.device)
            for name, value in self._module.named_buffers()
        }
        self._graph_bytes: dict[tuple[str, ...], int] = {}
        self.token_count = max(1, (image_size // _NOMINAL_PATCH) ** 2)

        image = torch.linspace(-1, 1, 3 * image_size**2).view(1, 3, image_size, image_size)
        with explaining_size(backbone.name, image_size), torch.no_grad():
            feature, stages = self._stages(image)
            if not feature.isfinite().all():
                remedy = OVERFLOW if dtype == torch.float16 else "Check its weights."
                raise InputError(f'The features of "{backbone.name}" are not finite. {remedy}')
            if not torch.allclose(feature, self.encode(image), rtol=0.05, atol=0.05):
                raise InputError(
                    f'"{backbone.name}" gives the same image different features each time, as a '
                    "model that masks patches does. Use its weights through timm."
                )
        self.width, self.depth = feature.shape[1], len(stages)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_module": shell(self.backbone.model)}

    def check(self, adaptation: Adaptation) -> None:
        super().check(adaptation)
        if len(adaptation.tensors()) > len(adaptation.edits) or adaptation.class_tokens != 1:
            raise InputError(
                f'Prefixes, offsets and class_tokens need a plain ViT, which "{self.backbone.name}"'
                " is not. Adapt it through edits alone."
            )

    def encode(self, images: Tensor, adaptation: Adaptation = UNADAPTED) -> Tensor:
        def forward(current: Adaptation) -> Tensor:
            return pooled(self._run(images, current.edits)).to(self.stream_dtype)

        return self._scaled(forward, images, self.folded(adaptation))

    def by_depth(self, images: Tensor, depths: Collection[int]) -> tuple[Tensor, dict[int, Tokens]]:
        feature, stages = self._stages(images)
        return feature, {depth: self._tokens(stages[max(0, depth - 1)]) for depth in depths}

    def graph_bytes(self, adaptation: Adaptation) -> int:
        """Measured, as what a second image adds."""
        edits = self.folded(adaptation).edits
        if (key := tuple(edits)) not in self._graph_bytes:
            self._graph_bytes[key] = max(1, self._kept(2, edits) - self._kept(1, edits))
        return self._graph_bytes[key]

    def _run(self, images: Tensor, edits: Weights, **options: bool) -> Any:
        reduced = self.dtype != self.stream_dtype
        products = self.dtype if reduced else None
        with _SWAPPING, torch.autocast(self.device.type, products, reduced, cache_enabled=False):
            return run(self._module, self.normalise(images), self._tensors | dict(edits), **options)

    def _stages(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The feature, and each block's or stage's output in whatever form the model has it."""
        if hasattr(self._module, "main_input_name"):  # A model of transformers.
            output = self._run(images, {}, output_hidden_states=True)
            stages = list(output.hidden_states[1:])
        else:
            stages = []
            with _SWAPPING, ExitStack() as hooks:
                for end in _stage_ends(self._module):
                    hook = end.register_forward_hook(lambda _, __, out: stages.append(out))
                    hooks.enter_context(hook)
                output = self._run(images, {})
        feature = pooled(output).to(self.stream_dtype)
        # A few models do not say where their stages end, and then the whole is one stage.
        return feature, stages or [feature[:, :, None, None]]

    def _tokens(self, stage: Tensor | tuple[Tensor, ...]) -> Tokens:
        x = (stage if isinstance(stage, Tensor) else stage[0]).to(self.stream_dtype)
        if x.ndim == 4 and getattr(self._module, "output_fmt", None) != "NHWC":
            return None, x.flatten(2).mT
        # A transformer's stream has a few huge channels, which its own last norm is there to tame.
        x, tensors = x.flatten(1, -2), self._tensors
        own = (n for n in _FINAL_NORMS if len(tensors.get(f"{n}.weight", ())) == x.shape[2])
        norm = next(own, None)
        gain, bias = (tensors.get(f"{norm}.{part}") for part in ("weight", "bias"))
        x = F.layer_norm(x, x.shape[2:], gain, bias, 1e-6)
        spare = x.shape[1] - math.isqrt(x.shape[1]) ** 2
        leading = getattr(self._module, "num_prefix_tokens", spare)
        if (x.shape[1] - leading) ** 0.5 % 1:  # CaiT and ConViT add their class token late.
            leading = spare
        return (x[:, 0] if leading else None), x[:, leading:]

    @torch.inference_mode(False)
    def _kept(self, count: int, edits: Weights) -> int:
        """The bytes that autograd keeps for a batch of this many images."""
        kept: list[Tensor] = []
        images = self._mean.new_zeros(count, 3, self.image_size, self.image_size)
        edits = {name: value.detach().clone().requires_grad_() for name, value in edits.items()}
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: kept.append(tensor.detach()), lambda nothing: nothing
        )
        with torch.enable_grad(), hooks:
            self._run(images.requires_grad_(not edits), edits)
        storages = (tensor.untyped_storage() for tensor in kept)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _stage_ends(module: Any) -> list[nn.Module]:
    """timm names the layers that end its stages. In our own small networks, pooling does."""
    named = getattr(module, "feature_info", [])
    names = [stage["module"] for stage in getattr(named, "info", named) if stage["module"]]
    layers = dict(module.named_modules())
    pools: list[nn.Module] = [layer for layer in layers.values() if isinstance(layer, nn.MaxPool2d)]
    return [layers[name] for name in names if name in layers] or pools
