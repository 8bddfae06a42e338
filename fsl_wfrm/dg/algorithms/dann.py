"""DANN (Ganin et al., 2016), as in DomainBed: features must not tell an MLP their source.

The MLP and the network take turns. The MLP lowers its loss J, and the network lowers the label loss
less `penalty` × J. J includes `gradient_penalty` times the mean squared length of its own slopes.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, descend, set_rate
from fsl_wfrm.dg.algorithms.search import Space, one_of, power, whole
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.objective import Losses
from fsl_wfrm.errors import require_between, require_integer


@dataclass(frozen=True)
class DANN(Algorithm):
    penalty: float = 1.0
    mlp_steps: int = 1
    """For each of the network's."""
    gradient_penalty: float = 0.0
    beta1: float = 0.5
    """Of both optimisers, if they are Adams."""
    mlp_width: int = 256
    mlp_layers: int = 3
    mlp_dropout: float = 0.0
    mlp_lr: float = 0.0
    """0 means the network's."""
    mlp_decay: float = 0.0

    space: ClassVar[Space] = {
        "penalty": power(10, -2, 2),
        "mlp_steps": whole(power(2, 0, 3)),
        "gradient_penalty": power(10, -2, 1),
        "beta1": one_of(0.0, 0.5),
        "mlp_width": whole(power(2, 6, 10)),
        "mlp_layers": one_of(3, 4, 5),
        "mlp_dropout": one_of(0.0, 0.1, 0.5),
        "mlp_lr": "lr",
        "mlp_decay": power(10, -6, -2),
    }

    def __post_init__(self) -> None:
        for name in ("mlp_steps", "mlp_width", "mlp_layers"):
            require_integer(f"The option {name}", getattr(self, name), 1)
        for name in ("beta1", "mlp_dropout"):
            require_between(f"The option {name}", getattr(self, name), 0, 0.99)

    def least_sources(self) -> int:
        return 2

    def start(self, learner: Learner) -> None:
        widths = [learner.network.width, *[self.mlp_width] * (self.mlp_layers - 1)]
        learner.mlp = nn.Sequential()
        for inputs, outputs in pairwise(widths):
            learner.mlp.extend(
                [nn.Linear(inputs, outputs), nn.Dropout(self.mlp_dropout), nn.ReLU()]
            )
        learner.mlp.append(nn.Linear(widths[-1], len(learner.sources)))
        learner.mlp_optimiser = learner.optimiser_of(learner.mlp)
        learner.mlp_optimiser.param_groups[0]["weight_decay"] = self.mlp_decay
        for optimiser in learner.optimisers:
            for group in optimiser.param_groups:
                if "betas" in group:
                    group["betas"] = self.beta1, 0.9

    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        losses = learner.losses(batch)
        confusion = self._source_loss(learner, losses.features, batch)
        if (step + 1) % (self.mlp_steps + 1) < self.mlp_steps:
            set_rate(learner.mlp_optimiser, self.mlp_lr or learner.schedule.rate(step))
            descend(learner.mlp_optimiser, confusion)
        else:
            descend(learner.optimiser, losses.mixed.mean() - self.penalty * confusion)
        return losses

    def _source_loss(self, learner: Learner, features: Tensor, batch: Batch) -> Tensor:
        sources = batch.labelled_by_source().labels
        each = F.cross_entropy(learner.mlp(features), sources, reduction="none")
        if not self.gradient_penalty:
            return each.mean()
        (slopes,) = torch.autograd.grad(each.sum(), features, create_graph=True)
        return each.mean() + self.gradient_penalty * slopes.square().sum(dim=1).mean()
