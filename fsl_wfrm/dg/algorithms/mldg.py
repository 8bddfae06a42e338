"""MLDG (Li et al., 2018), first-order as in DomainBed: a step on one source must help another.

The inner step uses a fresh copy of the recipe's optimiser. `meta_weight` multiplies the gradient
of the meta-test source.
"""

from dataclasses import dataclass
from itertools import cycle
from typing import ClassVar

import torch

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner
from fsl_wfrm.dg.algorithms.search import Space, one_of, power
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.objective import Losses
from fsl_wfrm.errors import require_integer


@dataclass(frozen=True)
class MLDG(Algorithm):
    meta_weight: float = 1.0
    meta_test: int = 2
    """How many of the sources."""

    needs: ClassVar = "classifier"
    space: ClassVar[Space] = {"meta_weight": power(10, -1, 1), "meta_test": one_of(1, 2)}

    def __post_init__(self) -> None:
        require_integer("The option meta_test", self.meta_test, 1)

    def least_sources(self) -> int:
        return self.meta_test + 1

    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        optimiser, count = learner.optimiser, len(batch.sources)
        weights = [weight for group in optimiser.param_groups for weight in group["params"]]
        before = [weight.detach().clone() for weight in weights]
        totals = [torch.zeros_like(weight) for weight in weights]
        order, seen = torch.randperm(count).tolist(), []
        for trained, tested in zip(order[: -self.meta_test], cycle(order[-self.meta_test :])):
            optimiser.zero_grad()
            seen.append(learner.losses(batch.only([trained])))
            seen[-1].mixed.mean().backward()
            learner.schedule.optimise(map(dict, optimiser.param_groups)).step()
            with learner.network.keeping_statistics():
                (self.meta_weight * learner.losses(batch.only([tested])).mixed.mean()).backward()
            for weight, start, total in zip(weights, before, totals, strict=True):
                weight.detach().copy_(start)
                if weight.grad is not None:  # The sum of both sources' gradients.
                    total += weight.grad / count
        for weight, total in zip(weights, totals, strict=True):
            weight.grad = total
        optimiser.step()
        return Losses.joined(seen)
