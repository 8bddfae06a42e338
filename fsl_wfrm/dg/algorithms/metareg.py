"""MetaReg (Balaji et al., 2018): a learned weighted L1 penalty, R = Σ ψ·|w|.

First ψ is learned, so that steps on one source's loss plus R help another source. Then the
network starts afresh, and is trained on the label loss plus R. The weights w are the classifier's.
Where sources have classes of their own, one's classifier means nothing to another, so w is the
extractor's last weight instead.

The defaults are ours and untuned, and ψ cannot go negative.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, descend, set_rate
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.objective import Losses
from fsl_wfrm.errors import require_integer


@dataclass(frozen=True)
class MetaReg(Algorithm):
    meta_length: float = 0.5
    """The steps that learn ψ, as a multiple of the schedule's, which follow them."""
    inner_steps: int = 3
    penalty_lr: float = 1e-5

    needs: ClassVar = "classifier"
    second_order: ClassVar = True

    def __post_init__(self) -> None:
        require_integer("The option inner_steps", self.inner_steps, 1)

    def least_sources(self) -> int:
        return 2

    def preparation(self, steps: int) -> int:
        return round(self.meta_length * steps)

    def start(self, learner: Learner) -> None:
        network = learner.network
        learner.shared_classes = len(network.ways) == 1
        ways = network.ways * len(learner.sources) if learner.shared_classes else network.ways
        learner.scout = learner.new_network(ways)
        learner.scout_optimiser = learner.optimiser_of(learner.scout)
        matrices = [name for name, weight in network.trainable().items() if weight.ndim > 1]
        learner.penalised = "heads.0.weight"
        if not learner.shared_classes:
            learner.penalised = (matrices or list(network.trainable()))[-1]
        learner.psi = nn.Parameter(torch.zeros_like(network.get_parameter(learner.penalised)))
        learner.psi_optimiser = torch.optim.Adam([learner.psi])
        learner.optimisers.append(learner.psi_optimiser)

    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        if step >= 0:
            losses = learner.losses(batch)
            penalty = (
                learner.psi.detach() * learner.network.get_parameter(learner.penalised).abs()
            ).sum()
            descend(learner.optimiser, losses.mixed.mean() + penalty)
            return losses

        losses = learner.objective(learner.scout, batch)
        descend(learner.scout_optimiser, losses.mixed.mean())
        first, second = torch.randperm(len(batch.sources))[:2].tolist()
        set_rate(learner.psi_optimiser, self.penalty_lr)
        descend(
            learner.psi_optimiser,
            self.meta_loss(learner, batch.only([first]), batch.only([second])),
        )
        with torch.no_grad():
            learner.psi.clamp_(min=0)  # A negative weight would reward unbounded growth.
        return losses

    def meta_loss(self, learner: Learner, trained: Batch, tested: Batch) -> Tensor:
        """The second source's loss after a few steps on the first's, differentiable in ψ."""
        (source,) = trained.sources
        head = learner.scout.head(source)
        weight = (
            head.weight
            if learner.shared_classes
            else learner.scout.get_parameter(learner.penalised)
        )
        weight = weight.detach().requires_grad_()
        with learner.scout.keeping_statistics(), sdpa_kernel(SDPBackend.MATH):
            inner, outer = (
                self._loss_of(learner, trained, head),
                self._loss_of(learner, tested, head),
            )
            for _ in range(self.inner_steps):
                loss = inner(weight) + (learner.psi * weight.abs()).sum()
                (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
                weight = weight - learner.schedule.lr * gradient
            return outer(weight)

    def _loss_of(
        self, learner: Learner, batch: Batch, head: nn.Linear
    ) -> Callable[[Tensor], Tensor]:
        """The batch's loss, as a function of w."""
        scout = learner.scout
        if learner.shared_classes:
            with torch.no_grad():
                features = scout(batch.images)
            return lambda w: F.cross_entropy(F.linear(features, w, head.bias), batch.labels)

        def loss(weight: Tensor) -> Tensor:
            constants = {name: value.detach() for name, value in scout.trainable().items()}
            features = functional_call(
                scout, constants | {learner.penalised: weight}, (batch.images,)
            )
            losses: Tensor = scout.cross_entropies(features, batch)
            return losses.mean()

        return loss
