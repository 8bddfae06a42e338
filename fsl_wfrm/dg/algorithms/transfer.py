"""Transfer (Zhang et al., 2021): no classifier near ours may do much better on one source.

A step on the mean loss is followed by one on `penalty` times the gap between the highest and the
lowest source's loss, under the worst classifier within `radius`. The main optimiser trains the
network, whereas DomainBed's random search gives it only the adversary's weights.
"""

from copy import deepcopy
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, descend
from fsl_wfrm.dg.algorithms.search import Space, one_of, power, uniform
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.objective import Losses


@dataclass(frozen=True)
class Transfer(Algorithm):
    penalty: float = 1.0
    radius: float = 2.0
    """How far the adversary's weights may lie from the classifier's."""
    ascent_steps: int = 10
    ascent_lr: float = 1e-3

    space: ClassVar[Space] = {
        "penalty": power(10, -2, 1),
        "radius": uniform(0.1, 3),
        "ascent_steps": one_of(1, 2, 5),
        "ascent_lr": power(10, -4.5, -2.5),
    }

    def least_sources(self) -> int:
        return 2

    def start(self, learner: Learner) -> None:
        learner.adversary = deepcopy(learner.network.heads)

    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        network, losses = learner.network, learner.losses(batch)
        descend(learner.optimiser, losses.mixed.mean())
        with network.keeping_statistics():
            loss = self.penalty * gap(learner.adversary, network(batch.images), batch)
            descend(learner.optimiser, loss)
            with torch.no_grad():
                features = network(batch.images)
        self._ascend(learner.adversary, network.heads, features, batch)
        return losses

    def _ascend(self, adversary: nn.ModuleList, heads: nn.Module, h: Tensor, batch: Batch) -> None:
        adversary.load_state_dict(heads.state_dict())
        weights, centres = list(adversary.parameters()), list(heads.parameters())
        for _ in range(self.ascent_steps):
            slopes = torch.autograd.grad(self.penalty * gap(adversary, h, batch), weights)
            with torch.no_grad():
                triples = zip(weights, slopes, centres, strict=True)
                offsets = [w + self.ascent_lr * slope - centre for w, slope, centre in triples]
                shrink = (self.radius / (nn.utils.get_total_norm(offsets) + 1e-12)).clamp(max=1)
                for weight, centre, offset in zip(weights, centres, offsets, strict=True):
                    weight.copy_(centre + shrink * offset)


def gap(heads: nn.ModuleList, features: Tensor, batch: Batch) -> Tensor:
    """The worst source's loss less the best's, under one head for all or one for each."""
    own = zip(
        batch.sources, features.split(batch.sizes), batch.labels.split(batch.sizes), strict=True
    )
    losses = torch.stack(
        [F.cross_entropy(heads[i % len(heads)](h), labels) for i, h, labels in own]
    )
    return losses.amax() - losses.amin()  # The gradient of `max` can wait for the device.
