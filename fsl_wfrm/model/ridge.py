"""Ridge regression, its held-out predictions, and its evidence as a Gaussian process.

Shapes: N rows, D columns, V kernels.
"""

import math
from copy import copy
from typing import Self

import torch
from torch import Tensor

BLOCK = 512
"""Rows that are copied at a time. The features as a whole never are."""
_MAX_STEPS = 20
_TOLERANCE = 0.01


class Ridge:
    """Regresses [N, way] `targets` on `features[rows] * scales`, with a free intercept.

    It holds one square matrix, whose side is the smaller of N and D.
    """

    def __init__(
        self, features: Tensor, rows: Tensor, scales: Tensor, targets: Tensor, penalty: float
    ) -> None:
        self._features, self._rows, self._scales = features, rows, scales
        self._penalty = penalty
        self._parts = [slice(start, start + BLOCK) for start in range(0, len(rows), BLOCK)]
        self._centre = mean_of(features, rows)
        self._is_wide = len(rows) <= features.shape[1]
        self._factor = self._cholesky()
        self._regress(targets)

    def of(self, targets: Tensor) -> Self:
        """The same regression of other targets, which shares this one's square matrix."""
        other = copy(self)
        other._regress(targets)
        return other

    def _regress(self, targets: Tensor) -> None:
        self.targets, centred = targets, targets - targets.mean(dim=0)
        if self._is_wide:
            dual = self._solve(centred)
            weight, self.residuals = self._weighted_sum(dual), self._penalty * dual
        else:
            weight = self._solve(self._weighted_sum(centred).T).T
            self.residuals = centred - torch.cat([self._block(p) @ weight.T for p in self._parts])
        self.weight = weight.mul_(self._scales).contiguous()
        """[way, D], for features as they are given."""
        self.bias = targets.mean(dim=0) - self.weight @ self._centre

    def held_out(self, groups: Tensor) -> Tensor:
        """[N, way]: each row's prediction by a fit without its group, of two or more.

        The hat matrix H takes targets to fitted values. A group's errors when it is held out are
        (I − H)⁻¹ times its residuals, for the group's own block of H.
        """
        errors = torch.empty_like(self.targets)
        for part in groups.argsort(stable=True).split(_whole_groups(groups.bincount().tolist())):
            if len(part) > max(BLOCK, self._features.shape[1]):
                errors[part] = self._errors_of_a_large_group(part)
                continue
            freedom = self._freedom(part).mul_(groups[part, None] == groups[part])
            errors[part] = torch.linalg.solve_ex(freedom, self.residuals[part]).result
        return self.targets - errors

    def _errors_of_a_large_group(self, part: Tensor) -> Tensor:
        """Its block of H is UᵀU for a U of D + 1 rows, so Woodbury's identity keeps this small."""
        half = torch.linalg.solve_triangular(self._factor, self._block(part).T, upper=False)
        root = torch.cat([half, half.new_full((1, len(part)), len(self._rows) ** -0.5)])
        small, residuals = -root @ root.T, self.residuals[part]
        small.diagonal().add_(1)
        errors: Tensor = residuals + root.T @ torch.linalg.solve_ex(small, root @ residuals).result
        return errors

    def _block(self, part: slice | Tensor) -> Tensor:
        return self._features[self._rows[part]].sub_(self._centre).mul_(self._scales)

    def _weighted_sum(self, weights: Tensor) -> Tensor:
        """[way, D] sums of the rows, from [N, way] weights."""
        total = weights.new_zeros(weights.shape[1], self._features.shape[1])
        for part in self._parts:
            total.addmm_(weights[part].T, self._block(part))
        return total

    def _cholesky(self) -> Tensor:
        side = min(len(self._rows), self._features.shape[1])
        square = self._features.new_zeros(side, side).T  # In LAPACK's order, to factor in place.
        for number, part in enumerate(self._parts):
            block = self._block(part)
            if not self._is_wide:
                square.addmm_(block.T, block)
                continue
            square[part, part] = block @ block.T
            for earlier in self._parts[:number]:  # Only the lower triangle is read.
                square[part, earlier] = block @ self._block(earlier).T
        square.diagonal().add_(self._penalty)
        torch.linalg.cholesky_ex(square, out=(square, torch.empty((), dtype=torch.int32)))
        return square

    def _solve(self, columns: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self._factor, columns, upper=False)
        solved: Tensor = torch.linalg.solve_triangular(self._factor.T, half, upper=True)
        return solved

    def _freedom(self, part: Tensor) -> Tensor:
        """I − H among these rows."""
        if self._is_wide:
            columns = self._factor.new_zeros(len(self._rows), len(part))
            columns[part, torch.arange(len(part))] = 1
        else:
            columns = self._block(part).T
        half: Tensor = torch.linalg.solve_triangular(self._factor, columns, upper=False)
        freedom = half.T @ half
        if self._is_wide:
            freedom.mul_(self._penalty)
        else:
            freedom.neg_().diagonal().add_(1)
        return freedom.sub_(1 / len(self._rows))  # The intercept's part.


def _whole_groups(sizes: list[int]) -> list[int]:
    """The lengths of runs of groups, each within BLOCK rows unless it is one larger group."""
    runs = [0]
    for size in sizes:
        if runs[-1] and runs[-1] + size > BLOCK:
            runs.append(0)
        runs[-1] += size
    return runs


def mean_of(features: Tensor, rows: Tensor) -> Tensor:
    return torch.stack([features[part].sum(dim=0) for part in rows.split(BLOCK)]).sum(0) / len(rows)


def evidence(
    kernels: Tensor, shares: Tensor, penalty: float, targets: Tensor
) -> tuple[float, Tensor, Tensor]:
    """The log marginal likelihood of one-hot `targets` under Σ shares × kernels + penalty × I.

    The [V, N, N] kernels are centred. The targets' means are free, and their scale the likeliest.
    Its gradient in the shares is the difference of the two [V] terms that follow it: what each
    kernel explains of the targets, and what it costs.
    """
    count, way = targets.shape
    covariance = torch.tensordot(shares, kernels, dims=1)
    covariance.diagonal().add_(penalty)
    factor = torch.linalg.cholesky_ex(covariance).L
    inverse, centred = torch.cholesky_inverse(factor), targets - targets.mean(dim=0)
    dual = inverse @ centred
    # Centring takes one dimension from the rows, and summing to 1 takes one from the columns.
    dimensions = (count - 1) * (way - 1)
    scale = (dual * centred).sum() / dimensions
    log_determinant = 2 * factor.diagonal().log().sum() - math.log(penalty)
    value = dimensions * (torch.log(2 * math.pi * scale) + 1) + (way - 1) * log_determinant
    explained = torch.tensordot(kernels, dual @ dual.T) / scale
    return -float(value) / 2, explained / 2, torch.tensordot(kernels, inverse) * (way - 1) / 2


def likeliest_shares(
    kernels: Tensor, prior: Tensor, strength: float, penalty: float, targets: Tensor
) -> Tensor:
    """The shares w that maximise the evidence + strength × Σ (prior × log w − w).

    That is a gamma prior on each. A step multiplies each share by the ratio of its gradient's
    positive and negative parts, which keeps it positive and needs no learning rate.
    """
    shares, best, highest = prior, prior, -math.inf
    for _ in range(_MAX_STEPS):
        value, explained, cost = evidence(kernels, shares, penalty, targets)
        value += strength * float((prior * shares.log() - shares).sum())
        if not value > highest + _TOLERANCE:
            break
        best, highest = shares, value
        shares = (shares * explained + strength * prior) / (cost + strength)
    return best
