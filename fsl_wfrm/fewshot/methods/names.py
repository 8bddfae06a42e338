"""`instant`, with the class names as its prior mean. docs/methods.md explains it.

Ridge regression fits the labels less `trust` times each image's cosines to the names, which are
then added back. It is linear in what it fits. So the scores are instant's own, plus `trust` times
the part of the cosines that the same regression fails to predict.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.errors import require_between, require_positive
from fsl_wfrm.fewshot.methods.instant import Instant, Solution, distinct_rows
from fsl_wfrm.model.readout import LinearReadout
from fsl_wfrm.model.ridge import Ridge

# Without them, the right factor would explain one image each of two classes perfectly.
_UNEXPLAINED_DIMENSIONS = 2


@dataclass(frozen=True)
class InstantWithNames(Instant):
    """Either the names mean nothing to the backbone, or their factor is log-normal."""

    log_odds: float = -1.0
    """That they mean something, before any image is seen."""
    usual_factor: float = 8.0
    factor_spread: float = 0.8
    caution: float = 0.5
    """The trust is this share of the expected factor, since only some of the names may be good."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("log_odds", self.log_odds, -100, 100)
        require_positive("usual_factor", self.usual_factor)
        require_between("factor_spread", self.factor_spread, 0, 5)
        require_between("caution", self.caution, 0)

    def with_names(self, solution: Solution, features: Tensor, names: Tensor) -> "NamedSolution":
        """From the taps that gave the `solution`, and the [way, D] embeddings of the names."""
        centred = (names - names.mean(dim=0)).to(features.dtype)
        plain = solution.regression
        cosines = plain.of(features[solution.rows, : names.shape[1]] @ centred.T)
        products = _products(plain, cosines, plain.targets, cosines.targets).sum(dim=0)
        objects = len(distinct_rows(solution.labels, solution.groups))
        trust, belief = self.weigh(products[None], torch.tensor([objects]), len(names))
        return NamedSolution(
            **vars(solution),
            head=self,
            names=centred,
            cosines=cosines,
            trust=float(trust),
            belief=float(belief),
        )

    def weigh(self, products: Tensor, objects: Tensor, way: int) -> tuple[Tensor, Tensor]:
        """For each of [sets, 3] `_products`: the trust, and the chance that the names have meaning.

        Each factor is weighed by the evidence of the labels, as in `ridge.evidence`.
        """
        steps = torch.linspace(-2.5, 2.5, 41, dtype=torch.float64)
        factors = self.usual_factor * (self.factor_spread * steps).exp()
        log_priors = self.log_odds + (-steps.square() / 2).log_softmax(dim=0)

        labels, both, cosines = products[:, :, None].unbind(dim=1)
        explained = (2 * factors * both - factors.square() * cosines) / labels.clamp(min=1e-12)
        seen = ((objects[:, None] - 1) * (way - 1)).clamp(min=0).double()
        dimensions = seen + _UNEXPLAINED_DIMENSIONS
        log_ratios = -dimensions / 2 * (-explained.clamp(max=1) * seen / dimensions).log1p()
        # The first column is for names that mean nothing, which the ratios are to.
        chances = F.pad(log_priors + log_ratios, (1, 0)).softmax(dim=1)[:, 1:]
        return self.caution * chances @ factors, chances.sum(dim=1)


@dataclass(frozen=True)
class NamedSolution(Solution):
    head: InstantWithNames
    names: Tensor
    """[way, D], less their mean."""
    cosines: Ridge
    """The same regression, of each image's cosines to them."""
    trust: float
    belief: float
    """The probability that the names mean something."""

    def readout(self) -> LinearReadout:
        weight = self.regression.weight - self.trust * self.cosines.weight
        weight[:, : self.names.shape[1]] += self.trust * self.names
        bias = self.regression.bias - self.trust * self.cosines.bias
        return LinearReadout(self.gains[:, None] * weight, self.gains * bias)

    def held_out(self) -> tuple[Tensor, Tensor]:
        rows, logits = super().held_out()
        if not len(rows):
            return rows, logits
        # instant makes up for the object that an image's own class is short of. The names lose
        # nothing by that, so raising their part too would favour the right answer.
        _, from_names = self._parts_held_out()
        return rows, logits + self.gains * from_names[torch.isin(self.rows, rows)]

    def is_helped(self) -> bool:
        """Whether the names probably mean something, and lower any held-out squared error."""
        objects = self.labels[distinct_rows(self.labels, self.groups)].bincount()
        scored = objects[self.labels] > 1
        if self.belief <= 0.5 or not scored.any():
            return self.belief > 0.5
        scores, from_names = self._parts_held_out()
        errors = (scores - self.regression.targets)[scored]
        return bool((errors + from_names[scored]).square().sum() < errors.square().sum())

    def _parts_held_out(self) -> tuple[Tensor, Tensor]:
        """instant's scores, and what the names add. The trust too is found without each group."""
        plain, cosines = self.regression, self.cosines
        groups = self.groups.unique(return_inverse=True)[1]
        scores, missed = plain.held_out(groups), cosines.targets - cosines.held_out(groups)
        whole = _products(plain, cosines, plain.targets, cosines.targets).sum(dim=0)
        # What a group adds to a product is its residuals times its held-out errors.
        added = _products(plain, cosines, plain.targets - scores, missed)
        sizes = groups[distinct_rows(self.labels, groups)].bincount()
        left = whole - added.new_zeros(len(sizes), 3).index_add_(0, groups, added)
        trusts, _ = self.head.weigh(left, sizes.sum() - sizes, len(self.names))
        return scores, trusts[groups, None].to(scores.dtype) * missed


def _products(plain: Ridge, named: Ridge, labels: Tensor, cosines: Tensor) -> Tensor:
    """[N, 3]: each row's part in YᵀR(Y), ZᵀR(Y) and ZᵀR(Z), for labels Y and cosines Z.

    R gives the residuals, and is the inverse of the covariance up to a constant.
    """
    pairs = (labels, plain), (cosines, plain), (cosines, named)
    return torch.stack([(own * fit.residuals).sum(dim=1).double() for own, fit in pairs], dim=1)
