"""The one training loop. It is never given the target, so nothing of the target can leak in."""

import hashlib
import json
import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from fsl_wfrm.dg.algorithms.base import Learner
from fsl_wfrm.dg.configurations import Configuration
from fsl_wfrm.dg.domains.batches import Batch, Batches, Split
from fsl_wfrm.dg.domains.domain import generator
from fsl_wfrm.dg.network.extractor import Extractor, Features
from fsl_wfrm.dg.network.frozen import Encoded
from fsl_wfrm.dg.network.network import Network
from fsl_wfrm.dg.network.objective import Losses
from fsl_wfrm.dg.network.schedule import AUGMENTATIONS
from fsl_wfrm.dg.network.scoring import accuracy_on, loss_on
from fsl_wfrm.errors import DivergenceError, require_kind
from fsl_wfrm.results.features import rounded
from fsl_wfrm.results.migrations import as_hashed
from fsl_wfrm.runtime.checkpoint import Checkpoint
from fsl_wfrm.runtime.devices import is_gpu, overriding, own_random_stream, seed_streams

State = dict[str, Tensor]


@dataclass(frozen=True)
class Training:
    """With the extractor, everything that trained weights depend on."""

    configuration: Configuration
    sources: tuple[Split, ...]
    seed: int
    heterogeneous: bool = False
    """Whether each source has its own classes, and so its own head."""
    omitted: Split | None = None
    """A source that is not trained on, but is scored in place of the sources' validation images."""
    keep: int | None = None
    """A step whose weights are wanted, beside the best and the last."""

    @classmethod
    def of(
        cls,
        configuration: Configuration,
        sources: Sequence[Split],
        seed: int,
        heterogeneous: bool = False,
    ) -> "Training":
        """With the schedules counted in steps."""
        schedule = configuration.schedule.in_steps([len(source.train) for source in sources])
        start = configuration.warm_start
        if start is not None:
            start = cls.of(start, sources, seed).configuration
        counted = replace(configuration, schedule=schedule, warm_start=start)
        return cls(counted, tuple(sources), seed, heterogeneous)

    @property
    def steps(self) -> range:
        length = self.configuration.schedule.steps or 0
        return range(-self.configuration.algorithm.preparation(length), length)

    def warm_start(self) -> "Training | None":
        start = self.configuration.warm_start
        return (
            None if start is None else Training(start, self.sources, self.seed, self.heterogeneous)
        )

    def ways(self) -> list[int]:
        sources = self.sources if self.heterogeneous else self.sources[:1]
        return [len(source.classes) for source in sources]

    def network(self, extractor: Extractor, ways: Sequence[int]) -> Network:
        """Built afresh every time, so that no training can see another's weights."""
        schedule, needs = self.configuration.schedule, self.configuration.algorithm.needs
        module: Features | Encoded
        if self.sources[0].data.features is None:
            module = extractor.build()
        else:
            features = torch.cat([own.images(own.train, None) for own in self.sources])
            module = Encoded(features, mapped=needs == "features").to(extractor.device)
        return Network(module, ways, schedule.dropout, schedule.freeze_batch_norm)

    def identity(self) -> str:
        """Tells a job's trainings apart. Stored checkpoints are named after it."""
        splits = (*self.sources, self.omitted)
        data = [split and (split.name, split.data.fingerprint) for split in splits]
        content = json.dumps([as_hashed(self.configuration.describe()), data, self.seed, self.keep])
        return hashlib.sha256(content.encode()).hexdigest()

    def key(self) -> Hashable:
        """Equal only for trainings that give the same weights, even in different jobs.

        The head may have classes that these sources lack, and two algorithms may share a name.
        """
        return self.identity(), self.sources[0].classes, type(self.configuration.algorithm)


@dataclass
class Trained:
    history: Tensor
    """[steps, 3]: the clean loss, the perturbed loss or NaN, and the classifier's weight norm."""
    done: int = 0
    validations: dict[int, float] = field(default_factory=dict)
    """Percent correct, by the steps taken."""
    states: dict[int, State] = field(default_factory=dict)
    """The network, by the steps taken: at its best, at the last step, and at `keep`."""
    seconds: float = 0.0
    waited: float = 0.0
    """The seconds that went on waiting for batches."""

    def best(self) -> int:
        """The earliest of the best steps."""
        return max(self.validations, key=self.validations.__getitem__)

    def curves(self, steps: range) -> dict[str, Any]:
        """For the report: the history's means over up to 100 stretches, each at its last step."""
        stretches = self.history.tensor_split(min(100, len(self.history)))
        means = torch.stack([stretch.mean(dim=0) for stretch in stretches])
        clean, perturbed, norm = rounded(means.T.numpy(), 5)
        return {
            "step": [steps.start + done for done in accumulate(map(len, stretches))],
            "clean_loss": clean,
            "perturbed_loss": perturbed if all(map(math.isfinite, perturbed)) else None,
            "weight_norm": norm,
            "validation_step": list(self.validations),
            "validation": list(self.validations.values()),
        }


class Trainer:
    """One training under way. It draws from torch's random stream, and reseeds it each step."""

    def __init__(
        self, extractor: Extractor, training: Training, start: State | None = None
    ) -> None:
        self.training, self.device = training, extractor.device
        configuration, sources = training.configuration, training.sources
        if extractor.dtype == torch.float16 and configuration.algorithm.second_order:
            extractor = replace(extractor, dtype=torch.float32)
        self._seed("start")
        self.network = training.network(extractor, training.ways())
        if start is not None:
            self.network.load_state_dict(self.network.state_dict() | start)
        self.batches = Batches(
            sources,
            configuration.schedule.batch_sizes(len(sources)),
            AUGMENTATIONS[configuration.schedule.augmentation],
            training.seed,
        )
        self.learner = Learner(
            self.network,
            configuration.objective,
            configuration.schedule,
            sources=tuple(source.name for source in sources),
            epoch=configuration.schedule.epoch([len(source.train) for source in sources]),
            new_network=partial(training.network, extractor),
            batch_at=partial(_batch_at, self.network, self.batches),
        )
        configuration.algorithm.start(self.learner)
        self.learner.to(self.network.extractor.mean).train()

    def step(self, step: int, images: Tensor, labels: Tensor) -> Tensor:
        """Learn from what `batches` drew for `step`, and return a row of the history."""
        self._seed(step)
        batch = _batch(self.network, self.batches.sizes, images, labels)
        self.learner.set_rates(step)
        algorithm = self.training.configuration.algorithm
        losses = algorithm.step(self.learner, batch, step)
        require_kind(f"{type(algorithm).__name__}.step", losses, Losses)
        clean = losses.clean.detach().mean()
        perturbed = clean * math.nan if losses.perturbed is None else losses.perturbed.detach()
        return torch.stack([clean, perturbed.mean(), self.network.weight_norm()])

    def run(
        self,
        stored: dict[str, Any] | None = None,
        checkpoint: Checkpoint | None = None,
        advance: Callable[[int], None] = lambda _: None,
    ) -> Trained:
        """Train to the end, from the start or from what a checkpoint had `stored`."""
        steps, schedule = self.training.steps, self.training.configuration.schedule
        trained = self._restore(stored) if stored else Trained(torch.zeros(len(steps), 3))
        advance(trained.done)
        trained.history = trained.history.to(self.device)
        left = steps[trained.done : len(trained.history)]
        clock = time.perf_counter()
        # The preparation's steps, which are negative, draw the batches that follow the last.
        with closing(self.batches.ahead(step % len(steps) for step in left)) as batches:
            for step in left:
                asked = time.perf_counter()
                drawn = next(batches)
                trained.waited += time.perf_counter() - asked
                trained.history[trained.done] = self.step(step, *drawn)
                trained.done += 1
                validating = step >= 0 and schedule.validates(step + 1)
                saving = checkpoint is not None and checkpoint.is_due()
                # Looking is free on a CPU. On a GPU it would stall the queue.
                if validating or saving or not is_gpu(self.device):
                    _require_finite(trained)
                if validating and not self.training.configuration.algorithm.reviews:
                    self._validate(trained, step + 1)
                elif validating and self._review(last=step == steps[-1]):
                    trained.history = trained.history[: trained.done]
                    self._validate(trained, steps.stop)
                ended = trained.done == len(trained.history)
                now = time.perf_counter()
                trained.seconds, clock = trained.seconds + now - clock, now
                if checkpoint and (saving or ended):
                    checkpoint.write(self._state(trained))
                advance(1)
                if ended:
                    break
        trained.history = trained.history.cpu()
        return trained

    def _on_sources(self, measure: Callable[..., float]) -> float:
        """The mean over the sources, on their validation images."""
        augmented = self.training.configuration.schedule.augment_validation
        augmentation = self.batches.augmentation if augmented else None
        return fmean(
            measure(self.network, split, split.val, source, augmentation)
            for source, split in enumerate(self.training.sources)
        )

    def _review(self, last: bool) -> bool:
        loss = self._on_sources(loss_on)
        self.learner.train()
        return self.training.configuration.algorithm.review(self.learner, loss, last) or last

    def _validate(self, trained: Trained, done: int) -> None:
        training, omitted = self.training, self.training.omitted
        if omitted is None:
            trained.validations[done] = self._on_sources(accuracy_on)
        else:
            trained.validations[done] = accuracy_on(self.network, omitted, omitted.train)
        self.learner.train()
        wanted = () if training.omitted else (trained.best(), training.keep, training.steps.stop)
        if done in wanted:
            state = self.network.state_dict()
            trained.states[done] = {key: value.to("cpu", copy=True) for key, value in state.items()}
        trained.states = {step: state for step, state in trained.states.items() if step in wanted}

    def _state(self, trained: Trained) -> dict[str, Any]:
        state: dict[str, Any] = {"trained": vars(trained)}
        if trained.done < len(trained.history):
            state["learner"] = self.learner.state_dict()
            state["memory"] = self.learner.memory
            state["optimisers"] = [optimiser.state_dict() for optimiser in self.learner.optimisers]
        return state

    def _restore(self, state: dict[str, Any]) -> Trained:
        if "learner" in state:
            self.learner.load_state_dict(state["learner"])
            self.learner.memory |= state.get("memory", {})
            for optimiser, own in zip(self.learner.optimisers, state["optimisers"], strict=True):
                optimiser.load_state_dict(own)
        return Trained(**state["trained"])

    def _seed(self, moment: int | str) -> None:
        seed = int(generator(self.training.seed, "torch", moment).integers(2**63))
        seed_streams(self.device, seed)


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Train in a random stream of our own, and with cuDNN's repeatable kernels."""
    cudnn = torch.backends.cudnn
    with (
        own_random_stream(device),
        overriding(cudnn, "benchmark", False),
        overriding(cudnn, "deterministic", True),
        torch.enable_grad(),
    ):
        yield


def _batch(network: Network, sizes: tuple[int, ...], images: Tensor, labels: Tensor) -> Batch:
    return Batch(network.extractor.scale(images), labels, tuple(range(len(sizes))), sizes)


def _batch_at(network: Network, batches: Batches, step: int) -> Batch:
    """Not a method, since a learner that held its trainer would keep both in memory."""
    return _batch(network, batches.sizes, *batches.draw(step))


def _require_finite(trained: Trained) -> None:
    clean_loss, _, weight_norm = trained.history[: trained.done].unbind(dim=1)
    finite = clean_loss.isfinite() & weight_norm.isfinite()
    if not finite.all():
        step = int((~finite).nonzero()[0]) + 1
        raise DivergenceError(f"The loss is not finite at step {step}. Lower --lr or --rho.")
