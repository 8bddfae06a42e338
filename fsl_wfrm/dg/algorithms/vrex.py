"""VREx (Krueger et al., 2021): the sources' mean loss, plus a penalty on its variance.

The switch of the penalty's weight resets the optimiser.
"""

from dataclasses import dataclass
from typing import ClassVar

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, descend
from fsl_wfrm.dg.algorithms.search import Space, power, whole
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.objective import Losses


@dataclass(frozen=True)
class VREx(Algorithm):
    penalty: float = 10.0
    switch_step: int = 500
    """Before this step, the penalty's weight is 1."""

    needs: ClassVar = "classifier"
    space: ClassVar[Space] = {"penalty": power(10, -1, 5), "switch_step": whole(power(10, 0, 4))}

    def least_sources(self) -> int:
        return 2

    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        if step == self.switch_step:
            learner.optimiser.state.clear()  # Its moments were of a gradient on another scale.
        weight = self.penalty if step >= self.switch_step else 1
        losses = learner.losses(batch)
        descend(learner.optimiser, losses.mixed.mean() + weight * losses.mixed.var(correction=0))
        return losses
