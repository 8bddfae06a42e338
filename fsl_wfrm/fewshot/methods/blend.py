"""A readout in which the tuned and the frozen backbone each have a say."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.backbones.taps import CELLS, Tap
from fsl_wfrm.errors import InputError, require_between, require_positive
from fsl_wfrm.model.readout import LinearReadout


@dataclass(frozen=True)
class Blend:
    """After the last step, two ridge classifiers take the head's place, and their logits are mixed.

    One sees the tuned backbone and the other the frozen one.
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

    def taps(self, depth: int) -> tuple[Tap, ...]:
        return Tap("feature"), Tap("layout", 2 * depth // 3)

    def readout(
        self, support: Tensor, labels: Tensor, width: int, class_tokens: int = 1
    ) -> LinearReadout:
        """From the tuned features and the taps of a backbone of this `width`."""
        halves = support.tensor_split([class_tokens * width], dim=1)
        tuned, frozen = (half.to("cpu").to(torch.float64, copy=True) for half in halves)
        labels = labels.cpu()  # Some accelerators have no float64.
        emphasis = torch.ones_like(frozen[0])
        emphasis[width:] = self.layout_weight**0.5
        own_weight, own_bias = _ridge_classifier(tuned, labels, self.ridge)
        frozen_weight, frozen_bias = _ridge_classifier(frozen.mul_(emphasis), labels, self.ridge)
        share = self.frozen_share
        weight = torch.cat([(1 - share) * own_weight, share * frozen_weight * emphasis], dim=1)
        bias = own_bias.lerp(frozen_bias, share)
        return LinearReadout(
            *((self.scale * part).to(support.dtype).to(support.device) for part in (weight, bias))
        )


def require_room(images: int, width: int, spare: int) -> None:
    """The regressions cannot go in chunks, so ask before training and not after it."""
    columns = (2 + CELLS) * width
    # The features in float32 and in float64, then a square matrix and its factors.
    needed = 12 * images * columns + 16 * min(images, columns) ** 2
    if needed > spare:
        raise InputError(
            f"Blending {images} support images needs {(needed - spare) / 1e9:.2f}GB more memory "
            "than is spare. Free some, raise --max-memory, or use --method wfrm."
        )


def _ridge_classifier(rows: Tensor, labels: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """The weight and bias that regress one-hot labels, with classes weighing the same.

    `rows` is overwritten.
    """
    targets = F.one_hot(labels).to(rows.dtype)
    shares, way = 1 / (targets @ targets.sum(dim=0)), targets.shape[1]
    centre, roots = shares @ rows / way, shares.sqrt()[:, None]
    rows, targets = rows.sub_(centre).mul_(roots), (targets - 1 / way) * roots
    is_wide = len(rows) < rows.shape[1]  # Either product gives the answer. Take the smaller.
    square = rows @ rows.T if is_wide else rows.T @ rows
    # The floor keeps rounding errors between identical images from being fitted.
    square.diagonal().add_(ridge * (square.trace() / way).clamp(min=1e-6))
    solved = torch.linalg.solve_ex(square, targets if is_wide else rows.T @ targets).result
    weight = solved.T @ rows if is_wide else solved.T
    return weight, -weight @ centre
