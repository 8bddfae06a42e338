"""Gaussian discriminant analysis beside the names (Wang et al., ICLR 2024). See docs/methods.md."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fsl_wfrm.adapters.adapter import class_means
from fsl_wfrm.errors import require_between
from fsl_wfrm.fewshot.methods.zeroshot import SCALE, NamedHead
from fsl_wfrm.model.readout import LinearReadout, Readout

_LEAST_SPREAD = 1e-6


@dataclass(frozen=True)
class GDA(NamedHead):
    """Adds alpha times the scores of Gaussians that share a covariance to the zero-shot logits."""

    alpha: float = 0.01

    def __post_init__(self) -> None:
        require_between("alpha", self.alpha, 0)

    def fit(self, support: Tensor, labels: Tensor, names: Tensor) -> Readout:
        rows, (way, width) = support.double(), names.shape
        means = class_means(rows, labels, way)
        deviations = rows - means[labels]
        scatter = deviations.T @ deviations
        spread = scatter.trace() / max(1, len(rows) - 1)
        if spread < _LEAST_SPREAD:  # One image a class has none, so that between classes stands in.
            spread = rows.var(dim=0).sum().clamp(min=_LEAST_SPREAD)
        scatter.diagonal().add_(spread)
        weight = width * torch.linalg.solve(scatter, means.T).T
        bias = -(weight * means).sum(dim=1) / 2 - math.log(way)
        weight = SCALE * names + self.alpha * weight
        return LinearReadout(weight.to(support.dtype), (self.alpha * bias).to(support.dtype))
