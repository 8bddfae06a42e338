"""Feature-Critic (Li, Yang, Zhou and Hospedales, 2019).

A critic ω gives an auxiliary loss A on the features. It is trained so that a step along A, on the
meta-train sources, lowers the loss of the meta-test sources. Each step divides the sources anew:

1. On meta-train, take the label loss L, and A = `beta` × critic(features).
2. Take two virtual steps at the first rate η: θ_old = θ − η∇L, and θ_new = θ_old − η∇A.
3. On meta-test, J = `meta_weight` × tanh(CE(θ_new) − CE(θ_old)).
4. The network follows ∇(L + A). The critic follows ∇J, which is second-order.

Unlike the released code, we take every gradient before any update, give both meta-test passes one
dropout mask, and leave no source idle on PACS. The defaults are the authors' for SGD, and those of
`decathlon` theirs for AMSGrad. They released none for Rotated MNIST, where an untrained critic's
gradient first swamps the labels' and then vanishes. `whole_batch`, `quiet_start` and `virtual_lr`
are our own remedies for that.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, descend, set_rate
from fsl_wfrm.dg.algorithms.erm import ERM
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.objective import Losses
from fsl_wfrm.errors import InputError, require_choice, require_integer

_LARGEST_CRITIC = 2**28
# The authors' values for AMSGrad, under which weight decay erases a critic with those for SGD.
_FOR_AMSGRAD = {"beta": 100.0, "meta_weight": 1000.0, "critic_lr": 1e-4, "hidden": 100}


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
    whole_batch: bool = False
    """The real step also learns the labels of the sources that are not meta-train, as ERM does."""
    quiet_start: bool = False
    """The critic's last layer starts at 0, so that it pushes nothing before it has learned."""
    virtual_lr: float = 0.0
    """The rate of the virtual step along A. 0 means the schedule's first."""
    always_train: str = ""
    """A source that is never meta-test."""
    summed: bool = False
    """Add the sources' losses, as the authors do, where ERM takes their mean."""
    warm_start: bool = True
    """First train plain ERM, and start from its selected step."""
    critic_only_until: float = 0.0
    """This and the next two are shares of the steps."""
    critic_decay_at: float = 1.0
    critic_frozen_from: float = 1.0

    flattened: ClassVar[bool] = False
    second_order: ClassVar = True
    shares: ClassVar = (
        "meta_test_share",
        "critic_only_until",
        "critic_decay_at",
        "critic_frozen_from",
    )
    recipe_options: ClassVar = {
        "rotated-mnist": {
            **_FOR_AMSGRAD,
            "critic_lr": 1e-5,
            "virtual_lr": 0.3,
            "whole_batch": True,
            "quiet_start": True,
            "warm_start": False,
        },
        "feature-critic-pacs": {"summed": True},
        "decathlon": {
            **_FOR_AMSGRAD,
            "meta_test": 2,
            "always_train": "imagenet12",
            "summed": True,
            "critic_only_until": 1 / 30,
            "critic_decay_at": 5 / 30,
            "critic_frozen_from": 10 / 30,
        },
    }
    recipe_schedules: ClassVar = {
        "decathlon": {
            "steps": 30_000,
            "milestones": ((5 / 30, 5), (12 / 30, 10), (15 / 30, 50), (20 / 30, 100)),
        }
    }

    def __post_init__(self) -> None:
        require_integer("The option hidden", self.hidden, 1)
        require_integer("The option meta_test", self.meta_test, 1)

    def least_sources(self) -> int:
        return self.meta_test + max(1, self.meta_train)

    def inputs(self, width: int) -> int:
        return width**2 if self.flattened else width

    def check(self, domains: Sequence[str], width: int) -> None:
        if self.always_train:
            require_choice("domain", self.always_train, domains)
        if (weights := self.inputs(width) * self.hidden) > _LARGEST_CRITIC:
            raise InputError(
                f"This critic would have {weights:,} weights, for features of width {width}. Use "
                "the plain feature-critic, or lower the option hidden."
            )

    def starts_from(self) -> Algorithm | None:
        return ERM() if self.warm_start else None

    def start(self, learner: Learner) -> None:
        learner.fixed = [i for i, name in enumerate(learner.sources) if name == self.always_train]
        learner.critic = nn.Sequential(
            nn.Linear(self.inputs(learner.network.width), self.hidden),
            nn.ReLU(),
            nn.Linear(self.hidden, 1),
            nn.Softplus(),
        )
        if self.quiet_start:
            nn.init.zeros_(learner.critic[2].weight)
        learner.critic_optimiser = learner.optimiser_of(learner.critic)

    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        learner.zero_grad()
        decayed = self._reached(learner, step, self.critic_decay_at)
        set_rate(learner.critic_optimiser, self.critic_lr / (10 if decayed else 1))
        # With no critic to teach, no source needs to be held back.
        if not self.beta or self._reached(learner, step, self.critic_frozen_from):
            losses = learner.losses(batch)
            loss = self._total(losses.mixed) + self.auxiliary(learner, losses.features, batch)
            descend(learner.optimiser, loss)
            return losses

        learning = self._reached(learner, step, self.critic_only_until)
        trained, tested = self.divide(learner, batch)
        with nullcontext() if learning else learner.network.keeping_statistics():
            losses, meta_loss = self.meta_loss(learner, trained, tested)
        meta_loss.backward(inputs=list(learner.critic.parameters()))
        learner.critic_optimiser.step()
        if learning:
            if self.whole_batch:
                self._add_the_rest(learner, batch, trained)
            learner.optimiser.step()
        return losses

    def divide(self, learner: Learner, batch: Batch) -> tuple[Batch, Batch]:
        """The meta-train and meta-test batches, of different sources."""
        order = [i for i in torch.randperm(len(batch.sources)).tolist() if i not in learner.fixed]
        tested, rest = order[: self.meta_test], learner.fixed + order[self.meta_test :]
        trained = rest[: self.meta_train or None]
        return batch.only(trained), batch.only(tested, self.meta_test_share)

    def auxiliary(self, learner: Learner, features: Tensor, batch: Batch) -> Tensor:
        sets = features.split(batch.sizes)
        if self.flattened:
            scores = learner.critic(torch.stack([(f.T @ f).flatten() for f in sets]))
        else:
            scores = torch.stack([learner.critic(f).mean() for f in sets])
        return self.beta * self._total(scores)

    def meta_loss(self, learner: Learner, trained: Batch, tested: Batch) -> tuple[Losses, Tensor]:
        """J, differentiable in the critic. Leaves ∇(L + A) in the network's gradients."""
        network, theta = learner.network, learner.network.trainable()
        with sdpa_kernel(SDPBackend.MATH):  # Fused attention has no second derivative.
            losses = learner.losses(trained)
        auxiliary = self.auxiliary(learner, losses.features, trained)
        self._total(losses.mixed).backward(retain_graph=True)
        pushes = torch.autograd.grad(
            auxiliary, list(theta.values()), create_graph=True, allow_unused=True
        )

        old, new = {}, {}
        for (name, weight), push in zip(theta.items(), pushes, strict=True):
            if weight.grad is not None and push is not None:
                old[name] = weight.detach() - learner.schedule.lr * weight.grad
                new[name] = old[name] - (self.virtual_lr or learner.schedule.lr) * push
                weight.grad += push.detach()

        def meta_test(weights: dict[str, Tensor]) -> Tensor:
            features = functional_call(network, weights, (tested.images,))
            return network.cross_entropies(features, tested)

        with network.keeping_statistics():
            with torch.no_grad(), network.rewinding():
                before = meta_test(old)
            change = meta_test(new) - before
        return losses, self.meta_weight * self._total(change.tanh())

    def _add_the_rest(self, learner: Learner, batch: Batch, trained: Batch) -> None:
        """Turn the network's gradients into those of all sources' labels, and meta-train's A."""
        rest = batch.only([source for source in batch.sources if source not in trained.sources])
        loss = learner.losses(rest).mixed.sum()
        if not self.summed:
            loss = loss / len(batch.sources)
            for weight in learner.network.parameters():
                if weight.grad is not None:
                    weight.grad *= len(trained.sources) / len(batch.sources)
        loss.backward()

    def _total(self, by_source: Tensor) -> Tensor:
        return by_source.sum() if self.summed else by_source.mean()

    def _reached(self, learner: Learner, step: int, share: float) -> bool:
        return step >= round(share * (learner.schedule.steps or 0))


@dataclass(frozen=True)
class FlattenedCritic(FeatureCritic):
    """The critic is an MLP on vec(FᵀF), for a source's [B, width] features F."""

    flattened: ClassVar[bool] = True
