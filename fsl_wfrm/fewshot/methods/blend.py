"""A readout in which the tuned and the frozen backbone each have a say."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from torch import Tensor

from fsl_wfrm.errors import require_between
from fsl_wfrm.fewshot.methods.instant import Instant, distinct_rows
from fsl_wfrm.model.readout import LinearReadout

_FAMILIAR, _UNFAMILIAR = 0.2, 0.5
"""The crowding below which a domain is wholly familiar, and that above which it is not at all."""


@dataclass(frozen=True)
class Blend:
    """After the last step, two classifiers take the head's place, and their logits are mixed.

    One is `instant`, on the frozen backbone. The other is its regression on the tuned feature.
    """

    frozen_share: float = 0.4
    _: KW_ONLY
    caution: float = 1.0
    """How much of the tuned share goes to `instant` too, at one shot in a familiar domain."""

    def __post_init__(self) -> None:
        require_between("frozen_share", self.frozen_share, 0, 1)
        require_between("caution", self.caution, 0, 1)

    def tuned_share(self, crowding: float, shots: float) -> float:
        """Where the backbone knows the domain, tuning on a few images mostly fits their noise."""
        familiarity = float(np.interp(crowding, [_FAMILIAR, _UNFAMILIAR], [1, 0]))
        withheld = self.caution * familiarity / math.pow(shots, 1 / 4)
        return (1 - self.frozen_share) * (1 - withheld)

    def readout(
        self,
        features: Tensor,
        tap_widths: Sequence[int],
        labels: Tensor,
        groups: Tensor | None = None,
        identities: Tensor | None = None,
    ) -> LinearReadout:
        """From rows of the tuned feature and then the taps. The rest is as in `Instant.fit`."""
        width = features.shape[1] - sum(tap_widths)
        tuned = Instant().fit(features[:, :width], [width], labels, groups, identities).readout()
        solution = Instant().fit(features[:, width:], tap_widths, labels, groups, identities)
        shots = len(distinct_rows(solution.labels, solution.groups)) / len(tuned.weight)
        frozen, share = solution.readout(), self.tuned_share(solution.crowding, shots)
        assert tuned.bias is not None
        assert frozen.bias is not None
        weight = torch.cat([share * tuned.weight, (1 - share) * frozen.weight], dim=1)
        return LinearReadout(weight, frozen.bias.lerp(tuned.bias, share)).to(features.device)
