"""Feature-Critic (Li, Yang, Zhou and Hospedales, 2019).

A critic ω gives an auxiliary loss A on the features. It is trained so that a step along A, on the
meta-train sources, lowers the loss of the meta-test sources.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, Setup, descend
from fsl_wfrm.dg.batches import Batch
from fsl_wfrm.dg.objective import Losses
from fsl_wfrm.errors import InputError, require_integer

_LARGEST_CRITIC = 2**28


@dataclass(frozen=True)
class FeatureCritic(Algorithm):
    """The critic is an MLP on each feature vector, averaged."""

    beta: float = 0.01
    """The auxiliary loss's weight."""
    meta_weight: float = 1.0
    critic_lr: float = 1e-3
    hidden: int = 512
    meta_train: int = 0
    """How many sources a step learns from. 0 means all that are not meta-test."""
    meta_test: int = 1
    meta_test_share: float = 0.5
    """Of a source's batch."""
    always_train: str = ""
    """A source that is never meta-test."""
    summed: bool = False
    """Add the sources' losses, as the authors do, where ERM takes their mean."""
    warm_start: bool = True
    critic_only_until: float = 0.0
    """This and the next two are shares of the steps."""
    critic_decay_at: float = 1.0
    critic_frozen_from: float = 1.0

    flattened: ClassVar[bool] = False
    shares: ClassVar = (
        "meta_test_share",
        "critic_only_until",
        "critic_decay_at",
        "critic_frozen_from",
    )

    def __post_init__(self) -> None:
        require_integer("The option hidden", self.hidden, 1)
        require_integer("The option meta_test", self.meta_test, 1)

    def start(self, setup: Setup) -> "FeatureCriticLearner":
        return FeatureCriticLearner(self, setup)

    def least_sources(self) -> int:
        return self.meta_test + max(1, self.meta_train)

    def inputs(self, width: int) -> int:
        return width**2 if self.flattened else width

    def check_width(self, width: int) -> None:
        if (weights := self.inputs(width) * self.hidden) > _LARGEST_CRITIC:
            raise InputError(
                f"This critic would have {weights:,} weights, for features of width {width}. Use "
                "the plain feature-critic, or lower the option hidden."
            )

    def starts_from_erm(self) -> bool:
        return self.warm_start


@dataclass(frozen=True)
class FlattenedCritic(FeatureCritic):
    """The critic is an MLP on vec(FᵀF), for a source's [B, width] features F."""

    flattened: ClassVar[bool] = True


class FeatureCriticLearner(Learner):
    def __init__(self, settings: FeatureCritic, setup: Setup) -> None:
        super().__init__(setup)
        self.settings, self.steps = settings, setup.steps
        self.fixed = [i for i, name in enumerate(setup.sources) if name == settings.always_train]
        self.critic = nn.Sequential(
            nn.Linear(settings.inputs(setup.network.extractor.width), settings.hidden),
            nn.ReLU(),
            nn.Linear(settings.hidden, 1),
            nn.Softplus(),
        )
        self.critic_optimiser = self.optimiser_of(self.critic)

    def set_rates(self, step: int) -> None:
        super().set_rates(step)
        decayed = self._reached(step, self.settings.critic_decay_at)
        for group in self.critic_optimiser.param_groups:
            group["lr"] = self.settings.critic_lr / (10 if decayed else 1)

    def step(self, batch: Batch, step: int) -> Losses:
        settings = self.settings
        self.zero_grad()
        # With no critic to teach, no source needs to be held back.
        if not settings.beta or self._reached(step, settings.critic_frozen_from):
            losses = self.objective(self.network, batch)
            loss = self._total(losses.mixed) + self.auxiliary(losses.features, batch)
            descend(self.optimiser, loss)
            return losses

        learning = self._reached(step, settings.critic_only_until)
        with nullcontext() if learning else self.network.keeping_statistics():
            losses, meta_loss = self.meta_loss(*self.divide(batch))
        meta_loss.backward(inputs=list(self.critic.parameters()))
        self.critic_optimiser.step()
        if learning:
            self.optimiser.step()
        return losses

    def divide(self, batch: Batch) -> tuple[Batch, Batch]:
        """The meta-train and meta-test batches, of different sources."""
        settings = self.settings
        order = [i for i in torch.randperm(len(batch.sources)).tolist() if i not in self.fixed]
        tested, rest = order[: settings.meta_test], self.fixed + order[settings.meta_test :]
        trained = rest[: settings.meta_train or None]
        return batch.only(trained), batch.only(tested, settings.meta_test_share)

    def auxiliary(self, features: Tensor, batch: Batch) -> Tensor:
        sets = features.split(batch.sizes)
        if self.settings.flattened:
            scores = self.critic(torch.stack([(f.T @ f).flatten() for f in sets]))
        else:
            scores = torch.stack([self.critic(f).mean() for f in sets])
        return self.settings.beta * self._total(scores)

    def meta_loss(self, trained: Batch, tested: Batch) -> tuple[Losses, Tensor]:
        """J, differentiable in the critic. Leaves ∇(L + A) in the network's gradients."""
        network, theta = self.network, self.network.trainable()
        with sdpa_kernel(SDPBackend.MATH):  # Fused attention has no second derivative.
            losses = self.objective(network, trained)
        auxiliary = self.auxiliary(losses.features, trained)
        self._total(losses.mixed).backward(retain_graph=True)
        pushes = torch.autograd.grad(
            auxiliary, list(theta.values()), create_graph=True, allow_unused=True
        )

        old, new = {}, {}
        for (name, weight), push in zip(theta.items(), pushes, strict=True):
            if weight.grad is not None and push is not None:
                old[name] = weight.detach() - self.schedule.lr * weight.grad
                new[name] = old[name] - self.schedule.lr * push
                weight.grad += push.detach()

        def meta_test(weights: dict[str, Tensor]) -> Tensor:
            features = functional_call(network, weights, (tested.images,))
            return network.cross_entropies(features, tested)

        with network.keeping_statistics():
            with torch.no_grad(), network.rewinding():
                before = meta_test(old)
            change = meta_test(new) - before
        return losses, self.settings.meta_weight * self._total(change.tanh())

    def _total(self, by_source: Tensor) -> Tensor:
        return by_source.sum() if self.settings.summed else by_source.mean()

    def _reached(self, step: int, share: float) -> bool:
        return step >= round(share * self.steps)
