"""Inter-domain mixup (IIMT; Yan et al., 2020): blends of two sources' images and labels.

Each source is blended with the next in a random ring, as in DomainBed. All pairs pass through the
network together, and there is one perturbation, from the blended loss.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, descend
from fsl_wfrm.dg.algorithms.search import Space, power
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.objective import Losses
from fsl_wfrm.errors import require_positive
from fsl_wfrm.runtime.devices import upload


@dataclass(frozen=True)
class Mixup(Algorithm):
    concentration: float = 0.2
    """Both parameters of the Beta distribution that λ is drawn from."""

    needs: ClassVar = "classifier"
    space: ClassVar[Space] = {"concentration": power(10, -1, 1)}

    def __post_init__(self) -> None:
        require_positive("The option concentration", self.concentration)

    def least_sources(self) -> int:
        return 2

    def draw(self, sources: int) -> tuple[list[int], Tensor]:
        """The sources in a ring, and a λ for each of them with the next."""
        concentrations = torch.full((sources,), float(self.concentration), dtype=torch.float64)
        shares = torch.distributions.Beta(concentrations, concentrations).sample()
        return torch.randperm(sources).tolist(), shares

    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        network, (ring, shares) = learner.network, self.draw(len(batch.sources))
        shares = upload(shares.to(batch.images.dtype), batch.images.device)
        following = ring[1:] + ring[:1]
        sizes = [min(batch.sizes[i], batch.sizes[j]) for i, j in zip(ring, following, strict=True)]
        first, second = batch.first(ring, sizes), batch.first(following, sizes)
        blends = map(torch.lerp, second.images.split(sizes), first.images.split(sizes), shares)

        def entropies(h: Tensor) -> Tensor:
            return network.cross_entropies(h, second).lerp(
                network.cross_entropies(h, first), shares
            )

        blended = first.showing(torch.cat(list(blends)))
        losses = learner.objective(network, blended, entropies=entropies)
        descend(learner.optimiser, losses.mixed.mean())
        return losses
