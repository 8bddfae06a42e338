"""SWAD (Cha et al., 2021): ERM, and the mean of every step's weights while validation is good.

A segment is the steps between two validations, and has the validation loss at its end.

The average starts at the lowest of `start_patience` segments in a row, if that is their first. It
ends, and training stops, before `end_patience` in a row exceed `tolerance` times their mean. The
authors' code also adds up to two segments before the start, and ours does not. Batch statistics
that are not frozen are then recomputed. Selection chooses among configurations but not among
steps. Six copies of the weights are kept in memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import ClassVar

import torch
from torch import Tensor

from fsl_wfrm.dg.algorithms.base import Learner
from fsl_wfrm.dg.algorithms.erm import ERM
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.objective import Losses
from fsl_wfrm.errors import require_between, require_integer

_STATISTICS_BATCHES = 500


@dataclass(frozen=True)
class SWAD(ERM):
    start_patience: int = 3
    end_patience: int = 6
    tolerance: float = 1.3

    reviews: ClassVar = True
    recipe_options: ClassVar = {"vlcs": {"tolerance": 1.2}}
    recipe_schedules: ClassVar = {
        **{name: {"validate_every": 100} for name in ("pacs", "officehome", "domainbed")},
        "vlcs": {"validate_every": 50},
        "frozen": {"validate_every": 25},  # The recipe validates once, which leaves no valley.
    }

    def __post_init__(self) -> None:
        require_integer("The option start_patience", self.start_patience, 1)
        require_integer("The option end_patience", self.end_patience, 1)
        require_between("The option tolerance", self.tolerance, 1)

    def start(self, learner: Learner) -> None:
        learner.register_buffer("segment", torch.zeros_like(_flattened(learner)))
        # `settled` sums the valley's segments that are too old to be `recent`.
        learner.memory |= {"steps": 0, "losses": [], "recent": [], "settled": 0}

    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        losses = super().step(learner, batch, step)
        learner.memory["steps"] += 1
        learner.segment.lerp_(_flattened(learner), 1 / learner.memory["steps"])
        return losses

    def review(self, learner: Learner, loss: float, last: bool) -> bool:
        memory = learner.memory
        losses, recent, memory["steps"] = memory["losses"], memory["recent"], 0
        losses.append(loss)
        recent.append(learner.segment.to("cpu", copy=True))
        valley, oldest = self.valley(losses), len(losses) - len(recent)
        if last or valley.stop < len(losses):
            inside = [own for index, own in enumerate(recent, oldest) if index in valley]
            _assign(learner, sum(inside, memory["settled"]) / len(valley))
            steps = range(min(learner.epoch, _STATISTICS_BATCHES))
            learner.network.recompute_statistics(map(learner.batch_at, steps))
            return True
        if len(recent) >= max(self.start_patience, self.end_patience):
            memory["settled"] = memory["settled"] + recent.pop(0) * (oldest in valley)
        return False

    def valley(self, losses: Sequence[float]) -> range:
        """The segments to average. Until the loss has stopped falling, that is the last alone."""
        count = len(losses)
        for start in range(count - self.start_patience + 1):
            if losses[start] == min(window := losses[start : start + self.start_patience]):
                threshold = self.tolerance * fmean(window)
                for end in range(start + 1, count - self.end_patience + 1):
                    if min(losses[end : end + self.end_patience]) > threshold:
                        return range(start, end)
                return range(start, count)
        return range(count - 1, count)


def _weights(learner: Learner) -> list[Tensor]:
    return [weight.detach() for weight in learner.network.parameters() if weight.requires_grad]


def _flattened(learner: Learner) -> Tensor:
    return torch.cat([weight.flatten() for weight in _weights(learner)])


def _assign(learner: Learner, flat: Tensor) -> None:
    weights = _weights(learner)
    for weight, part in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
        weight.copy_(part.view(weight.shape))
