"""A readout in which the tuned and the frozen backbone each have a say."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.adapters.layout import CELLS
from fsl_wfrm.adapters.readout import LinearReadout
from fsl_wfrm.errors import require_between, require_positive


@dataclass(frozen=True)
class Blend:
    """After the last step, two ridge classifiers take the head's place, and their logits are mixed.

    One sees the tuned backbone and the other the frozen one. They are fitted apart because tuning
    makes the support set look easier than it is, and a joint fit would trust that half alone.
    """

    frozen_share: float = 0.4
    layout_weight: float = 0.5
    """The squared length of the layout, beside a frozen feature of length 1."""
    ridge: float = 0.06
    """Relative to the features' variance, with every class weighing as one image."""
    scale: float = 12.0

    def __post_init__(self) -> None:
        require_between("frozen_share", self.frozen_share, 0, 1)
        require_between("layout_weight", self.layout_weight, 0)
        require_positive("ridge", self.ridge)
        require_positive("scale", self.scale)

    def readout(self, support: Tensor, labels: Tensor, width: int) -> LinearReadout:
        """From features that a backbone of this `width` gave with a `blended` adaptation."""
        first = support.shape[1] - (1 + CELLS) * width
        tuned, frozen = support[:, :first].double(), support[:, first:]
        emphasis = torch.ones_like(frozen[0], dtype=torch.float64)
        emphasis[width:] = self.layout_weight**0.5
        own_weight, own_bias = _ridge_classifier(tuned, labels, self.ridge)
        frozen_weight, frozen_bias = _ridge_classifier(frozen * emphasis, labels, self.ridge)
        share = self.frozen_share
        weight = torch.cat([(1 - share) * own_weight, share * frozen_weight * emphasis], dim=1)
        bias = own_bias.lerp(frozen_bias, share)
        return LinearReadout(*((self.scale * part).to(support.dtype) for part in (weight, bias)))


def _ridge_classifier(rows: Tensor, labels: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """The weight and bias that regress one-hot labels, with classes weighing the same."""
    targets = F.one_hot(labels).to(rows.dtype)
    sizes, way = targets @ targets.sum(dim=0), targets.shape[1]
    centre = (1 / sizes) @ rows / way
    rows = rows - centre
    gram = rows @ rows.T
    variance = (gram.diagonal() / sizes).sum() / way
    # The floor keeps rounding errors between identical images from being fitted.
    gram.diagonal().add_(ridge * variance.clamp(min=1e-6) * sizes)
    weight = torch.linalg.solve_ex(gram, targets - 1 / way).result.T @ rows
    return weight, -weight @ centre
