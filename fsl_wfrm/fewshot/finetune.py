"""The one fine-tuning loop."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fsl_wfrm.adapters.readout import Readout
from fsl_wfrm.adapters.vit import UNADAPTED, Adaptation, Encoder
from fsl_wfrm.errors import DivergenceError
from fsl_wfrm.fewshot.chunks import Chunking
from fsl_wfrm.fewshot.methods import Method


@dataclass(frozen=True)
class Fitted:
    """What a method learned from one support set."""

    adaptation: Adaptation
    readout: Readout
    losses: tuple[float, ...] = ()
    """The total loss before each step."""

    def logits(self, features: Tensor) -> Tensor:
        """[B, way], from features that were encoded with `adaptation`."""
        logits = self.readout.logits(features)
        if not logits.isfinite().all():
            remedy = "Lower --lr or --rho" if self.losses else "Check the backbone's weights"
            raise DivergenceError(f"The predictions are not finite. {remedy}.")
        return logits


class Tuner:
    """One episode's adapter, head and optimiser. `step` never waits for the device."""

    def __init__(
        self,
        encoder: Encoder,
        method: Method,
        tokens: Tensor,
        labels: Tensor,
        seed: int,
        chunking: Chunking | None = None,
        max_memory: int | None = None,
    ) -> None:
        adapter, schedule = method.adapter, method.schedule
        assert adapter is not None
        self.encoder, self.method, self.tokens = encoder, method, tokens
        labels = labels.to(encoder.device, copy=True)  # Autograd refuses inference tensors.
        start = chunking or Chunking.plan(encoder, UNADAPTED, max_memory)
        self.adapter = start.attempt(
            lambda: adapter.start(
                encoder, start.split(tokens), labels, torch.Generator().manual_seed(seed)
            )
        )
        self.head = method.head.start(encoder.width, labels, encoder.stream_dtype)
        self.chunking = chunking or Chunking.plan(encoder, self.adapter(), max_memory)
        self.chunking.held = min(self.chunking.held, len(tokens))
        self.chunking.size = min(self.chunking.size, len(tokens))
        self.optimiser = torch.optim.AdamW(
            [
                {"params": list(self.head.parameters()), "lr": schedule.lr, "weight_decay": 0.0},
                {
                    "params": list(self.adapter.parameters()),
                    "lr": schedule.lr * schedule.adapter_lr_ratio,
                    "weight_decay": schedule.adapter_weight_decay,
                },
            ],
            eps=schedule.eps,
            fused=True,
        )

    def step(self) -> Tensor:
        """Update the parameters once, and return the loss from before the update."""
        loss = self.chunking.attempt(self._support_gradients)
        penalty = self.adapter.penalty()
        if penalty is not None:
            penalty.backward()
            loss = loss + penalty.detach()
        self.optimiser.step()
        return loss

    @torch.no_grad()
    def fitted(self, losses: tuple[float, ...]) -> Fitted:
        adaptation = self.adapter().map(lambda tensor: tensor.detach().clone())
        features = self.chunking.map(lambda t: self.encoder.features(t, adaptation), self.tokens)
        return Fitted(adaptation, self.head.readout(features), losses)

    def _support_gradients(self) -> Tensor:
        self.optimiser.zero_grad()
        # The adapter runs once a step: chunks add their gradients to copies of its outputs.
        emitted = self.adapter()
        copies = emitted.map(lambda tensor: tensor.detach().requires_grad_())
        loss = self.chunking.backpropagate(
            lambda tokens: self.encoder.features(tokens, copies),
            lambda features: self.head.loss(features, self.method.perturbation),
            self.tokens,
        )
        gradients = [copy.grad for copy in copies.tensors().values()]
        torch.autograd.backward(list(emitted.tensors().values()), gradients)
        return loss


def fine_tune(
    encoder: Encoder,
    method: Method,
    tokens: Tensor,
    labels: Tensor,
    *,
    seed: int = 0,
    chunking: Chunking | None = None,
    max_memory: int | None = None,
    on_step: Callable[[], None] = lambda: None,
) -> Fitted:
    """Fit `method` to a support set's [B, T, D] tokens and its labels, which run from 0 up."""
    if method.adapter is None:
        chunking = chunking or Chunking.plan(encoder, UNADAPTED, max_memory)
        return fit_frozen(method, chunking.map(encoder.features, tokens), labels)

    # Whatever mode the caller is in, the loop needs gradients and chooses its own precision.
    with torch.enable_grad(), torch.autocast(encoder.device.type, enabled=False):
        tuner = Tuner(encoder, method, tokens, labels, seed, chunking, max_memory)
        losses = tokens.new_zeros(method.schedule.steps)
        for step in range(method.schedule.steps):
            losses[step] = tuner.step()
            # Looking is free on a CPU. On a GPU it would stall the queue, so we look at the end.
            if losses.is_cpu and not losses[step].isfinite():
                break
            on_step()
        if not losses.isfinite().all():
            step = int((~losses.isfinite()).nonzero()[0])
            raise DivergenceError(
                f"The loss is not finite at step {step + 1}. Lower --lr or --rho."
            )
        return tuner.fitted(tuple(losses.tolist()))


def fit_frozen(method: Method, features: Tensor, labels: Tensor) -> Fitted:
    """Fit a method that has no adapter to a support set's [B, D] unadapted features."""
    head = method.head.start(features.shape[1], labels.to(features.device), features.dtype)
    return Fitted(UNADAPTED, head.readout(features))


def encode(
    encoder: Encoder,
    images: Tensor,
    adaptation: Adaptation = UNADAPTED,
    max_memory: int | None = None,
) -> Tensor:
    """[B, D] features of images that are needed only once, such as queries."""
    chunking = Chunking.plan(encoder, adaptation, max_memory)
    return chunking.map(lambda chunk: encoder.features(encoder.embed(chunk), adaptation), images)
