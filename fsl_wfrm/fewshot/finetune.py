"""The one fine-tuning loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from fsl_wfrm.adapters.adapter import Setup, start_adapter
from fsl_wfrm.backbones.adaptation import UNADAPTED, Adaptation
from fsl_wfrm.backbones.encoder import Encoder
from fsl_wfrm.backbones.taps import Tap, tap_widths, tapped
from fsl_wfrm.errors import DivergenceError, InputError, require_kind
from fsl_wfrm.fewshot.chunks import Chunking
from fsl_wfrm.fewshot.methods.heads import HeadState
from fsl_wfrm.fewshot.methods.instant import Instant, instant_taps, require_room_to_solve
from fsl_wfrm.fewshot.methods.method import Method
from fsl_wfrm.fewshot.methods.zeroshot import NamedHead
from fsl_wfrm.model.readout import Readout
from fsl_wfrm.risk import wfrm_loss
from fsl_wfrm.runtime.devices import own_random_stream, upload
from fsl_wfrm.runtime.memory import spare_bytes


@dataclass(frozen=True)
class Fitted:
    """What a method learned from one support set."""

    adaptation: Adaptation
    readout: Readout
    losses: tuple[float, ...] = ()
    """The total loss before each step."""
    taps: tuple[Tap, ...] = ()

    def features(self, encoder: Encoder, images: Tensor, max_memory: int | None = None) -> Tensor:
        """[B, D] of images that are needed only once, such as queries."""
        folded = encoder.folded(self.adaptation)
        chunking = Chunking.plan(encoder, folded, max_memory)
        return chunking.map(lambda chunk: tapped(encoder, self.taps, chunk, folded), images)

    def logits(self, features: Tensor) -> Tensor:
        """[B, way]"""
        logits = self.readout.logits(features)
        if not logits.isfinite().all():
            remedy = "Lower --lr or --rho" if self.losses else "Check the backbone's weights"
            raise DivergenceError(f"The predictions are not finite. {remedy}.")
        return logits


class HeadTuner:
    """One episode's head and optimiser. Both start at the first sight of the features."""

    def __init__(self, method: Method, labels: Tensor, seed: int) -> None:
        self.method = method
        self.labels = labels.clone()  # Autograd refuses inference tensors.
        self.generator = torch.Generator().manual_seed(seed)
        self.adapter_parameters: list[torch.nn.Parameter] = []
        self.head: HeadState | None = None
        self.steps_taken = 0
        self._optimiser: torch.optim.Optimizer | None = None

    def loss(self, support: Tensor, views: Tensor | None = None) -> Tensor:
        """Of the support's features, or of its `views` against them."""
        head, labels, perturbation = self._started(support), self.labels, self.method.perturbation
        scored = support if views is None else views
        if len(scored) > len(labels):
            labels = labels.repeat(len(scored) // len(labels))
        head.begin_step(self.steps_taken, None if views is None else views.detach())
        if perturbation is None:
            return head.loss(scored, labels, support)
        # ε follows the gradient by every path, prototypes included. The perturbed features are
        # then scored against the clean prototypes, which keep their gradient.
        loss = wfrm_loss(
            lambda h: head.loss(h, labels, h if views is None else support),
            scored,
            perturbation=perturbation,
            perturbed_loss_fn=lambda perturbed: head.loss(perturbed, labels, support),
        )
        head.zero_grad()  # A user's perturbation may have found ε by a backward pass.
        return loss

    def zero_grad(self) -> None:
        for parameter in (*self.adapter_parameters, *(self.head.parameters() if self.head else ())):
            parameter.grad = None

    def update(self) -> None:
        assert self.head is not None
        schedule = self.method.schedule
        self._optimiser = self._optimiser or schedule.start(
            self.head.parameters(), self.adapter_parameters
        )
        for group in self._optimiser.param_groups:
            full_rate = group.setdefault("initial_lr", group["lr"])
            group["lr"] = full_rate * schedule.factor(self.steps_taken)
        self._optimiser.step()
        self.steps_taken += 1

    @torch.no_grad()
    def readout(self, support: Tensor) -> Readout:
        head = self._started(support).eval()
        readout = require_kind("A head's `readout`", head.readout(support), Readout)
        if (shape := list(readout.logits(support[:1]).shape)) != [1, head.way]:
            raise InputError(f"A readout must give one image [1, {head.way}] logits, not {shape}.")
        return readout.to(support.device)

    def _started(self, support: Tensor) -> HeadState:
        if self.head is None:
            assert not isinstance(self.method.head, Instant | NamedHead), "FrozenPass fits these"
            head = self.method.head.start(support.detach(), self.labels, self.generator)
            self.head = require_kind("A head's `start`", head, HeadState).to(
                support.device, support.dtype
            )
        return self.head


class Tuner(HeadTuner):
    """Tunes an adapter too. After the first, `step` waits for the device only in float16."""

    def __init__(
        self,
        encoder: Encoder,
        method: Method,
        images: Tensor,
        labels: Tensor,
        seed: int,
        chunking: Chunking | None = None,
        max_memory: int | None = None,
    ) -> None:
        super().__init__(method, upload(labels, encoder.device), seed)
        adapter, views = method.adapter, method.views
        assert adapter is not None
        self.encoder, self.images = encoder, upload(images, encoder.device)
        frozen = chunking or Chunking.plan(encoder, UNADAPTED, max_memory)
        self.adapter = frozen.attempt(
            lambda: start_adapter(
                adapter,
                Setup(
                    encoder,
                    frozen.split(self.images),
                    self.labels,
                    self.generator.manual_seed(seed),
                ),
            )
        )
        self.adapter_parameters = list(self.adapter.parameters())
        with torch.no_grad():
            adaptation = self.adapter()
            # Whatever is the same at every step is computed once.
            self.tokens = None
            if views is None and (halves := encoder.halves(adaptation)):
                self.tokens, self._finish = frozen.map(halves[0], self.images), halves[1]
            self.chunking = chunking or Chunking.plan(encoder, adaptation, max_memory)

        drawn = views.draw(method.schedule.steps, len(images), self.generator) if views else []
        self._draws = [upload(draws, encoder.device).to(encoder.stream_dtype) for draws in drawn]
        most = max(len(images), self._clean_images() + max(map(len, drawn), default=0))
        self.chunking.held = min(self.chunking.held, most)
        self.chunking.size = min(self.chunking.size, most)

    def step(self) -> Tensor:
        """Update the parameters once, and return the loss from before the update."""
        loss = self.chunking.attempt(self._support_gradients)
        penalty = self.adapter.penalty()
        if penalty is not None:
            penalty.backward()
            loss = loss + penalty.detach()
        self.update()
        return loss

    @torch.no_grad()
    def fitted(
        self,
        losses: tuple[float, ...],
        final: Encoder,
        groups: Tensor | None = None,
        identities: Tensor | None = None,
    ) -> Fitted:
        adaptation = self.adapter.eval()().map(lambda tensor: tensor.detach().clone())
        blend, folded = self.method.blend, final.folded(adaptation)
        taps = instant_taps(final.depth) if blend else ()
        features = self.chunking.map(lambda chunk: tapped(final, taps, chunk, folded), self.images)
        if blend is None:
            return Fitted(adaptation, self.readout(features), losses)
        readout = blend.readout(features, tap_widths(final, taps), self.labels, groups, identities)
        return Fitted(adaptation, readout, losses, taps)

    def _clean_images(self) -> int:
        """How many images a step encodes as they are, ahead of its views."""
        views = self.method.views
        return len(self.images) if views is None or views.clean_prototypes else 0

    def _support_gradients(self) -> Tensor:
        self.zero_grad()
        count, adaptation = len(self.images), self.encoder.folded(self.adapter())

        def loss(h: Tensor) -> Tensor:
            return self.loss(h[:count], h[count:]) if len(h) > count else self.loss(h)

        if self.tokens is not None:
            return self.chunking.backpropagate_through(adaptation, self._finish, loss, self.tokens)
        draws = self._draws[self.steps_taken] if self._draws else torch.empty(0)
        clean = self._clean_images() if len(draws) else count

        def encode(rows: Tensor, adaptation: Adaptation) -> Tensor:
            pixels = self.encoder.normalise(self.images[rows % count])
            if self.method.views is not None and len(draws):
                is_view, draw_of_row = rows >= clean, (rows - clean).clamp(min=0)
                viewed = self.method.views.apply(pixels, draws[draw_of_row])
                pixels = viewed.where(is_view[:, None, None, None], pixels)
            return self.encoder.encode(pixels, adaptation)

        rows = torch.arange(clean + len(draws), device=self.encoder.device)
        return self.chunking.backpropagate_through(adaptation, encode, loss, rows)


def fine_tune(
    encoder: Encoder,
    method: Method,
    images: Tensor,
    labels: Tensor,
    *,
    seed: int = 0,
    chunking: Chunking | None = None,
    max_memory: int | None = None,
    final: Encoder | None = None,
    groups: Tensor | None = None,
    identities: Tensor | None = None,
    on_step: Callable[[], None] = lambda: None,
) -> Fitted:
    """Fit `method` to a support set's images and its labels, which run from 0 up.

    `final` makes the readout's features, if they are wanted in another precision. A blend takes
    the `groups` and `identities` as `Instant.fit` does.
    """
    final = final or encoder
    if method.adapter is None:
        chunking = chunking or Chunking.plan(final, UNADAPTED, max_memory)
        return fit_frozen(method, chunking.map(final.encode, images), labels, seed, on_step)

    with _training(method, encoder.device, seed):
        tuner = Tuner(encoder, method, images, labels, seed, chunking, max_memory)
        if method.blend is not None:
            _require_room_to_blend(tuner, max_memory)
        losses = _take_steps(tuner.step, method.schedule.steps, on_step)
        return tuner.fitted(losses, final, groups, identities)


def fit_frozen(
    method: Method,
    features: Tensor,
    labels: Tensor,
    seed: int = 0,
    on_step: Callable[[], None] = lambda: None,
) -> Fitted:
    """Fit a method that has no adapter to a support set's [B, D] unadapted features."""
    tuner, support = HeadTuner(method, upload(labels, features.device), seed), features.clone()

    def step() -> Tensor:
        tuner.zero_grad()
        loss = tuner.loss(support)
        if not loss.requires_grad:
            raise InputError("This method has nothing to learn. Give it an adapter, or no steps.")
        loss.backward()
        tuner.update()
        return loss.detach()

    with _training(method, features.device, seed):
        losses = _take_steps(step, method.schedule.steps, on_step)
        return Fitted(UNADAPTED, tuner.readout(support), losses)


@torch.no_grad()
def _require_room_to_blend(tuner: Tuner, max_memory: int | None) -> None:
    """The regressions cannot go in chunks, so ask before training and not after it."""
    encoder = tuner.encoder
    columns = encoder.width * tuner.adapter().class_tokens
    columns += sum(tap_widths(encoder, instant_taps(encoder.depth)))
    spare = spare_bytes(torch.device("cpu"), None if encoder.device.type == "cuda" else max_memory)
    require_room_to_solve(len(tuner.labels), int(tuner.labels.max()) + 1, columns, spare)


@contextmanager
def _training(method: Method, device: torch.device, seed: int) -> Iterator[None]:
    """Whatever mode the caller is in, the loop needs gradients and chooses its own precision."""
    # Our own parts draw from a generator. A user's may draw from torch's, through dropout, say.
    seeded = nullcontext() if method.is_built_in else own_random_stream(device, seed)
    with seeded, torch.enable_grad(), torch.autocast(device.type, enabled=False):
        yield


def _take_steps(
    step: Callable[[], Tensor], count: int, on_step: Callable[[], None]
) -> tuple[float, ...]:
    losses = []
    for _ in range(count):
        losses.append(step())
        # Looking is free on a CPU. On a GPU it would stall the queue, so we look at the end.
        if losses[-1].is_cpu and not losses[-1].isfinite():
            break
        on_step()
    history = torch.stack(losses) if losses else torch.empty(0)
    if not history.isfinite().all():
        first = int((~history.isfinite()).nonzero()[0])
        raise DivergenceError(f"The loss is not finite at step {first + 1}. Lower --lr or --rho.")
    return tuple(history.tolist())
