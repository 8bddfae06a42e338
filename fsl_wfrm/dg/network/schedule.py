"""How long, how fast and on what batches a network is trained."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from fsl_wfrm.errors import (
    InputError,
    require_between,
    require_choice,
    require_integer,
    require_positive,
)
from fsl_wfrm.images.augment import Augmentation

AUGMENTATIONS: dict[str, Augmentation | None] = {
    "none": None,
    "standard": Augmentation(least_area=0.8, flip=0.5, jitter=0.4),
    "domainbed": Augmentation(least_area=0.7, flip=0.5, jitter=0.3, grey=0.1),
    "shift": Augmentation(shift=4, flip=0.75),
}
OPTIMISERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "adam": torch.optim.Adam,
    "amsgrad": partial(torch.optim.Adam, amsgrad=True),
}


@dataclass(frozen=True)
class Schedule:
    optimiser: str = "sgd"
    lr: float = 2e-3
    weight_decay: float = 5e-4
    classifier_weight_decay: float | None = None
    """If None, the classifier is decayed like the rest."""
    batch_size: int = 16
    shared_batch: bool = True
    """Whether the sources share `batch_size` among them, or each has as many."""
    steps: int | None = None
    epochs: int | None = 50
    """Counts only if `steps` is None."""
    milestones: tuple[tuple[float, float], ...] = ()
    """From each share of the steps on, the first rate is divided by the number beside it."""
    validate_every: int | None = None
    """If None, once an epoch. The last step is always validated."""
    validate_first: bool = False
    """DomainBed counts from 0, so it validates after steps 1, 301, 601 and so on."""
    augmentation: str = "none"
    augment_validation: bool = False
    dropout: float = 0.0
    freeze_batch_norm: bool = False

    def __post_init__(self) -> None:
        require_choice("optimiser", self.optimiser, OPTIMISERS)
        require_choice("augmentation", self.augmentation, AUGMENTATIONS)
        require_positive("--lr", self.lr)
        require_between("--weight-decay", self.weight_decay, 0)
        require_between("--dropout", self.dropout, 0, 0.99)
        require_integer("--batch-size", self.batch_size, 2, 100_000)
        if self.classifier_weight_decay is not None:
            require_between("--classifier-weight-decay", self.classifier_weight_decay, 0)
        if self.steps is not None:
            require_integer("--steps", self.steps, 1)
        if self.epochs is not None:
            require_integer("--epochs", self.epochs, 1, 100_000)
        if self.validate_every is not None:
            require_integer("--validate-every", self.validate_every, 1, math.inf)

    def batch_sizes(self, sources: int) -> tuple[int, ...]:
        if not self.shared_batch:
            return (self.batch_size,) * sources
        each, extra = divmod(self.batch_size, sources)
        if each < 2:
            raise InputError(
                f"The recipe's batch of {self.batch_size} is too small for {sources} sources. "
                "Give --batch-size, which counts the images of each source."
            )
        return tuple(each + (source < extra) for source in range(sources))

    def epoch(self, sizes: Sequence[int]) -> int:
        """The steps that draw as many images as sources of these sizes hold."""
        return math.ceil(sum(sizes) / sum(self.batch_sizes(len(sizes))))

    def in_steps(self, sizes: Sequence[int]) -> "Schedule":
        """The same schedule, no longer depending on the sources' sizes."""
        epoch = self.epoch(sizes)
        steps = self.steps or epoch * (self.epochs or 1)
        return replace(self, steps=steps, epochs=None, validate_every=self.validate_every or epoch)

    def validates(self, done: int) -> bool:
        assert self.validate_every is not None
        return done == self.steps or (done - self.validate_first) % self.validate_every == 0

    def rate(self, step: int) -> float:
        """The rate of `step`, which counts from 0."""
        assert self.steps is not None
        passed = [by for share, by in self.milestones if step >= max(1, round(share * self.steps))]
        return self.lr / (passed[-1] if passed else 1)

    def optimise(self, parameters: Iterable[Any]) -> torch.optim.Optimizer:
        return OPTIMISERS[self.optimiser](parameters, lr=self.lr, weight_decay=self.weight_decay)
