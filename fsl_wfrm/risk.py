"""Worst-case Feature Risk Minimization (Lei et al., TMLR 2023) and its baselines.

For features h and a loss L, the objective is (1 − α)·L(h) + α·L(h + ε). The perturbations differ
in how they find ε, which is always a constant: no gradient flows through it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

__all__ = ["FGSM", "PGD", "WFRM", "wfrm_loss"]

LossFunction = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Perturbation(ABC):
    """A radius `rho`, and the weight `alpha` of the perturbed loss."""

    rho: float
    alpha: float = 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.rho < math.inf:
            raise ValueError(f"rho must be a finite number of at least 0, not {self.rho}.")
        if not 0 <= self.alpha <= 1:
            raise ValueError(f"alpha must be between 0 and 1, not {self.alpha}.")

    @abstractmethod
    def epsilon(self, loss_fn: LossFunction, features: Tensor) -> Tensor:
        """The step ε for [batch, ...] features, in their shape and without a graph."""


@dataclass(frozen=True)
class WFRM(Perturbation):
    """The steepest step of L2 length `rho` for each sample (Proposition 1)."""

    rho: float = 10.0

    def epsilon(self, loss_fn: LossFunction, features: Tensor) -> Tensor:
        return _l2_ascent(_gradient(loss_fn, features), self.rho).to(features.dtype)


@dataclass(frozen=True)
class RelativeWFRM(Perturbation):
    """WFRM whose radius is `rho` times each feature's own length, so that it has no unit."""

    rho: float = 0.4
    centred: bool = False
    """Measure lengths from the batch's mean. Where all the features are nearly alike, a share of
    their whole length dwarfs the classes' differences, and training then erases those."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rho > 1:
            raise ValueError(
                f"Here rho is a share of a feature's length, so at most 1, not {self.rho}. "
                "Give each method its own, as in wfrm@rho=10,wfrm-plus@rho=0.7."
            )

    def epsilon(self, loss_fn: LossFunction, features: Tensor) -> Tensor:
        step = _l2_ascent(_gradient(loss_fn, features), self.rho)
        rows = features.detach()
        lengths = _lengths(rows - rows.mean(dim=0) if self.centred else rows)
        return (step * lengths).to(features.dtype)


@dataclass(frozen=True)
class FGSM(Perturbation):
    """FGSM-F: `rho` times the gradient's sign, so a step of L2 length rho·√dim."""

    rho: float = 0.01

    def epsilon(self, loss_fn: LossFunction, features: Tensor) -> Tensor:
        return (self.rho * _gradient(loss_fn, features).sign()).to(features.dtype)


@dataclass(frozen=True)
class PGD(Perturbation):
    """`steps` ascent steps from ε = 0, each projected onto the L2 ball of radius `rho`.

    `step_size` defaults to 2.5·rho / steps, enough to reach the boundary and move along it.
    """

    rho: float = 10.0
    steps: int = 5
    step_size: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps < 1:
            raise ValueError(f"steps must be at least 1, not {self.steps}.")
        if self.step_size is not None and not 0 < self.step_size < math.inf:
            raise ValueError(f"step_size must be a finite number above 0, not {self.step_size}.")

    def epsilon(self, loss_fn: LossFunction, features: Tensor) -> Tensor:
        step_size = self.step_size or 2.5 * self.rho / self.steps
        epsilon = torch.zeros_like(features)
        for _ in range(self.steps):
            moved = epsilon + _l2_ascent(_gradient(loss_fn, features + epsilon), step_size)
            shrink = (self.rho / (_lengths(moved) + 1e-12)).clamp(max=1)
            epsilon = (moved * shrink).to(features.dtype)
        return epsilon


PERTURBATIONS: dict[str, Perturbation] = {"wfrm": WFRM(), "fgsm-f": FGSM(), "pgd": PGD()}


def wfrm_loss(
    loss_fn: LossFunction,
    features: Tensor,
    rho: float | None = None,
    alpha: float | None = None,
    *,
    perturbation: str | Perturbation = "wfrm",
    perturbed_loss_fn: LossFunction | None = None,
) -> Tensor:
    """Mix the loss of `features` with the loss of their worst neighbours.

    Only `loss_fn` is evaluated more than once, so whatever made the features still runs once
    forward and once backward.

    Args:
        loss_fn: Maps [batch, dim] features to a scalar loss.
        features: One row per sample. Further dimensions count as part of the row.
        rho: The radius. Defaults to the perturbation's own: 10, or 0.01 for FGSM-F.
        alpha: The weight of the perturbed loss. Defaults to the perturbation's own, 0.5.
        perturbation: "wfrm", "fgsm-f", "pgd", or an instance of `WFRM`, `FGSM` or `PGD`.
        perturbed_loss_fn: Scores h + ε in place of `loss_fn`, which still defines ε.
    """
    if isinstance(perturbation, str):
        if perturbation not in PERTURBATIONS:
            raise ValueError(
                f'Unknown perturbation "{perturbation}". Choose from: {", ".join(PERTURBATIONS)}.'
            )
        perturbation = PERTURBATIONS[perturbation]
    perturbation = with_strength(perturbation, rho, alpha)
    if features.ndim < 2:
        raise ValueError(f"features must have shape [batch, dim], not {list(features.shape)}.")

    clean = loss_fn(features)
    if clean.ndim != 0:
        raise ValueError(f"loss_fn must return a scalar, not shape {list(clean.shape)}.")
    if perturbation.alpha == 0 or (perturbation.rho == 0 and perturbed_loss_fn is None):
        return clean
    epsilon = perturbation.epsilon(loss_fn, features.detach().requires_grad_()).detach()
    perturbed = (perturbed_loss_fn or loss_fn)(features + epsilon)
    return (1 - perturbation.alpha) * clean + perturbation.alpha * perturbed


def with_strength(
    perturbation: Perturbation, rho: float | None, alpha: float | None
) -> Perturbation:
    """A copy with whichever of `rho` and `alpha` are given."""
    return replace(
        perturbation,
        rho=perturbation.rho if rho is None else float(rho),
        alpha=perturbation.alpha if alpha is None else float(alpha),
    )


def _gradient(loss_fn: LossFunction, features: Tensor) -> Tensor:
    """The loss's gradient, in at least float32: the 1e-12 that guards a norm is 0 in float16."""
    if torch.is_inference_mode_enabled():
        raise ValueError("ε needs a gradient. Use torch.no_grad() in place of inference mode.")
    kind = features.device.type
    products = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else features.dtype
    if torch.float16 not in (products, features.dtype):
        return _scaled_gradient(loss_fn, features, 1)
    # A confident sample's gradient underflows in float16 unless the loss is scaled up, and then a
    # steep one's overflows. Both are always taken, so that distributed ranks stay in step.
    gradient = torch.zeros_like(features, dtype=torch.float32)
    for scale in (1, 1024):
        own = _scaled_gradient(loss_fn, features, scale)
        gradient = own.where(_lengths(own).isfinite(), gradient)
    return gradient


def _scaled_gradient(loss_fn: LossFunction, features: Tensor, scale: int) -> Tensor:
    with torch.enable_grad():
        probe = features.detach().requires_grad_()
        loss = loss_fn(probe) * scale
        gradient = None
        if loss.requires_grad:
            with _unseen_by_ddp(loss):
                (gradient,) = torch.autograd.grad(loss, probe, allow_unused=True)
    if gradient is None:
        raise ValueError("loss_fn must compute its result from the features that it is given.")
    return gradient.to(torch.promote_types(gradient.dtype, torch.float32)) / scale


@contextmanager
def _unseen_by_ddp(loss: Tensor) -> Iterator[None]:
    """Keep DistributedDataParallel from taking this backward pass for its static graph.

    It learns from the first pass which weights to synchronise, and the pass for ε reaches none.
    """
    waiting = []
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        wrappers = {node.ddp_weakref() for node in _nodes(loss) if hasattr(node, "ddp_weakref")}
        static = [ddp for ddp in wrappers if ddp.static_graph]
        waiting = [ddp for ddp in static if not ddp._static_graph_delay_allreduce_enqueued]
    for ddp in waiting:
        ddp._static_graph_delay_allreduce_enqueued = True
    try:
        yield
    finally:
        for ddp in waiting:
            ddp._static_graph_delay_allreduce_enqueued = False


def _nodes(loss: Tensor) -> set[Any]:
    """The graph that `loss` was computed by."""
    found, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [before for before, _ in node.next_functions]
    return found


def _lengths(rows: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(rows, dim=tuple(range(1, rows.ndim)), keepdim=True)
    return lengths


def _l2_ascent(gradient: Tensor, radius: float) -> Tensor:
    return radius * gradient / (_lengths(gradient) + 1e-12)
