"""What the trainer asks of an algorithm, and what it gives it to work with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from torch import Tensor, nn
from torch.optim import Optimizer

from fsl_wfrm.dg.algorithms.search import Space
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.network import Network
from fsl_wfrm.dg.network.objective import Change, Losses, Objective
from fsl_wfrm.dg.network.schedule import Schedule


class Learner(nn.Module):
    """One training's state, to which an algorithm adds modules and buffers of its own.

    A checkpoint holds its `state_dict`, its `optimisers` and its `memory`.
    """

    def __init__(
        self,
        network: Network,
        objective: Objective,
        schedule: Schedule,
        sources: tuple[str, ...],
        epoch: int,
        new_network: Callable[[Sequence[int]], Network],
        batch_at: Callable[[int], Batch],
    ) -> None:
        """`epoch` is in steps. `new_network` gives another, with heads for so many classes."""
        super().__init__()
        self.network, self.objective, self.schedule = network, objective, schedule
        self.sources, self.epoch, self.new_network = sources, epoch, new_network
        self.batch_at = batch_at
        self.memory: dict[str, Any] = {}  # Numbers, CPU tensors and lists of them.
        self.optimisers: list[Optimizer] = []
        self.optimiser = self.optimiser_of(network)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def losses(self, batch: Batch, change: Change | None = None) -> Losses:
        """The network's label losses, with `change` applied to the features that it classifies."""
        return self.objective(self.network, batch, change)

    def set_rates(self, step: int) -> None:
        for optimiser in self.optimisers:
            set_rate(optimiser, self.schedule.rate(step))

    def optimiser_of(self, module: nn.Module) -> Optimizer:
        groups: list[dict[str, Any]] = [{"params": module.parameters()}]
        if isinstance(module, Network):
            groups = [
                {"params": module.trainable().values()},
                {"params": module.heads.parameters()},
            ]
            if self.schedule.classifier_weight_decay is not None:
                groups[1]["weight_decay"] = self.schedule.classifier_weight_decay
        self.optimisers.append(self.schedule.optimise(groups))
        return self.optimisers[-1]


@dataclass(frozen=True)
class Algorithm(ABC):
    """Each field is one of `--options`. What changes during a training lives in the learner."""

    space: ClassVar[Space] = {}
    """How a random search draws the fields."""
    shares: ClassVar[tuple[str, ...]] = ()
    """The fields that cannot exceed 1."""
    second_order: ClassVar[bool] = False
    """Whether it differentiates the extractor twice, for which fp16 gives way to fp32."""

    needs: ClassVar[Literal["classifier", "features", "pixels"]] = "features"
    """What it must be able to change. A frozen backbone gets a linear map for "features"."""
    trains_extractor: ClassVar[bool] = True
    reviews: ClassVar[bool] = False
    """Whether `review` decides on the final weights, in place of selection among the steps."""
    recipe_options: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """By a recipe's name, the fields that have other defaults under it."""
    recipe_schedules: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Likewise, where its schedule differs from the recipe's."""

    def start(self, learner: Learner) -> None:  # noqa: B027
        """Give the learner what `step` needs beside the network and its optimiser."""

    @abstractmethod
    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        """Learn from a batch of every source, and return the label losses from before."""

    def least_sources(self) -> int:
        return 1

    def check(self, domains: Sequence[str], width: int) -> None:  # noqa: B027
        """Refuse domains, or a width of features, that it cannot work with."""

    def preparation(self, steps: int) -> int:
        """The steps that come before the schedule's. They count up to −1, unvalidated."""
        return 0

    def starts_from(self) -> "Algorithm | None":
        """One that is trained first, unperturbed, and whose selected network is the start."""
        return None

    def review(self, learner: Learner, loss: float, last: bool) -> bool:
        """Given the sources' validation loss, whether to stop with the network as it leaves it."""
        return last

    def describe(self) -> dict[str, Any]:
        return {"type": type(self).__name__, **asdict(self)}


def set_rate(optimiser: Optimizer, rate: float) -> None:
    for group in optimiser.param_groups:
        group["lr"] = rate


def descend(optimiser: Optimizer, loss: Tensor) -> None:
    """One step of `optimiser` on `loss`, which leaves no gradient on any other's parameters."""
    optimiser.zero_grad()
    loss.backward(inputs=[p for group in optimiser.param_groups for p in group["params"]])
    optimiser.step()
