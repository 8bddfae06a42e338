"""MetaReg (Balaji et al., 2018): a learned weighted L1 penalty, R = Σ ψ·|w|.

First ψ is learned, so that steps on one source's loss plus R help another source. Then the
network starts afresh, and is trained on the label loss plus R. The weights w are the classifier's.
Where sources have classes of their own, one's classifier means nothing to another, so w is the
extractor's last weight instead.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, Setup, descend
from fsl_wfrm.dg.batches import Batch
from fsl_wfrm.dg.objective import Losses
from fsl_wfrm.errors import require_integer


@dataclass(frozen=True)
class MetaReg(Algorithm):
    meta_length: float = 0.5
    """The steps that learn ψ, as a multiple of the schedule's, which follow them."""
    inner_steps: int = 3
    penalty_lr: float = 1e-5

    def __post_init__(self) -> None:
        require_integer("The option inner_steps", self.inner_steps, 1)

    def start(self, setup: Setup) -> Learner:
        return MetaRegLearner(self, setup)

    def least_sources(self) -> int:
        return 2

    def preparation(self, steps: int) -> int:
        return round(self.meta_length * steps)


class MetaRegLearner(Learner):
    def __init__(self, settings: MetaReg, setup: Setup) -> None:
        super().__init__(setup)
        self.settings, network = settings, setup.network
        self.shared_classes = len(network.ways) == 1
        ways = network.ways * len(setup.sources) if self.shared_classes else network.ways
        self.scout = setup.new_network(ways)
        self.scout_optimiser = self.optimiser_of(self.scout)
        matrices = [name for name, weight in network.trainable().items() if weight.ndim > 1]
        self.penalised = "heads.0.weight"
        if not self.shared_classes:
            self.penalised = (matrices or list(network.trainable()))[-1]
        self.psi = nn.Parameter(torch.zeros_like(network.get_parameter(self.penalised)))
        self.psi_optimiser = torch.optim.Adam([self.psi])
        self.optimisers.append(self.psi_optimiser)

    def set_rates(self, step: int) -> None:
        super().set_rates(step)
        self.psi_optimiser.param_groups[0]["lr"] = self.settings.penalty_lr

    def step(self, batch: Batch, step: int) -> Losses:
        if step >= 0:
            losses = self.objective(self.network, batch)
            penalty = (self.psi.detach() * self.network.get_parameter(self.penalised).abs()).sum()
            descend(self.optimiser, losses.mixed.mean() + penalty)
            return losses

        losses = self.objective(self.scout, batch)
        descend(self.scout_optimiser, losses.mixed.mean())
        first, second = torch.randperm(len(batch.sources))[:2].tolist()
        descend(self.psi_optimiser, self.meta_loss(batch.only([first]), batch.only([second])))
        with torch.no_grad():
            self.psi.clamp_(min=0)  # A negative weight would reward unbounded growth.
        return losses

    def meta_loss(self, trained: Batch, tested: Batch) -> Tensor:
        """The second source's loss after a few steps on the first's, differentiable in ψ."""
        (source,) = trained.sources
        head = self.scout.head(source)
        weight = head.weight if self.shared_classes else self.scout.get_parameter(self.penalised)
        weight = weight.detach().requires_grad_()
        with self.scout.keeping_statistics(), sdpa_kernel(SDPBackend.MATH):
            inner, outer = self._loss_of(trained, head), self._loss_of(tested, head)
            for _ in range(self.settings.inner_steps):
                loss = inner(weight) + (self.psi * weight.abs()).sum()
                (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
                weight = weight - self.schedule.lr * gradient
            return outer(weight)

    def _loss_of(self, batch: Batch, head: nn.Linear) -> Callable[[Tensor], Tensor]:
        """The batch's loss, as a function of w."""
        scout = self.scout
        if self.shared_classes:
            with torch.no_grad():
                features = scout(batch.images)
            return lambda w: F.cross_entropy(F.linear(features, w, head.bias), batch.labels)

        def loss(weight: Tensor) -> Tensor:
            constants = {name: value.detach() for name, value in scout.trainable().items()}
            features = functional_call(scout, constants | {self.penalised: weight}, (batch.images,))
            return scout.cross_entropies(features, batch).mean()

        return loss
