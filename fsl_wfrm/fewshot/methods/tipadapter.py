"""Tip-Adapter (Zhang et al., ECCV 2022), without training."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.errors import require_between
from fsl_wfrm.fewshot.methods.zeroshot import SCALE, NamedHead
from fsl_wfrm.model.readout import CacheReadout, Readout


@dataclass(frozen=True)
class TipAdapter(NamedHead):
    """Each support image adds alpha × exp(−beta × (1 − cosine)) to its class's zero-shot logit."""

    alpha: float = 1.17
    beta: float = 1.0
    """The authors start their search for both from these values on ImageNet."""

    def __post_init__(self) -> None:
        require_between("alpha", self.alpha, 0)
        require_between("beta", self.beta, 0)

    def fit(self, support: Tensor, labels: Tensor, names: Tensor) -> Readout:
        votes = self.alpha * F.one_hot(labels, len(names)).to(support.dtype)
        return CacheReadout(SCALE * names, support.clone(), votes, support.new_tensor(self.beta))
