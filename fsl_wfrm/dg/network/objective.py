"""The label loss of every algorithm: cross-entropy, mixed with that of the worst neighbours."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.network import Network
from fsl_wfrm.risk import Perturbation

Change = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Losses:
    """Each of the first three has one entry for each source of the batch."""

    mixed: Tensor
    """(1 − α)·clean + α·perturbed: what an algorithm minimises."""
    clean: Tensor
    perturbed: Tensor | None
    features: Tensor
    """[B, width], as the network gave them."""

    @classmethod
    def joined(cls, parts: Sequence["Losses"]) -> "Losses":
        perturbed = [part.perturbed for part in parts if part.perturbed is not None]
        return cls(
            torch.cat([part.mixed for part in parts]),
            torch.cat([part.clean for part in parts]),
            torch.cat(perturbed) if perturbed else None,
            torch.cat([part.features for part in parts]),
        )


@dataclass(frozen=True)
class Objective:
    perturbation: Perturbation | None = None
    on_pixels: bool = False
    clamp: bool = False
    """Score ReLU(h + ε), as the authors' released code does. Their paper does not."""

    def __call__(
        self,
        network: Network,
        batch: Batch,
        change: Change | None = None,
        entropies: Change | None = None,
    ) -> Losses:
        """`change` alters the features first. `entropies` takes them to each source's loss."""
        perturbation, change = self.perturbation, change or (lambda h: h)
        entropies = entropies or (lambda h: network.cross_entropies(h, batch))
        if perturbation is not None and perturbation.rho and self.on_pixels:
            with network.keeping_statistics():

                def of_images(images: Tensor) -> Tensor:
                    with network.rewinding():
                        return entropies(change(network(images)))

                epsilon = perturbation.epsilon(lambda x: of_images(x).mean(), batch.images.detach())
                perturbed = of_images(batch.images + epsilon)

        features = network(batch.images)
        clean = entropies(changed := change(features))
        if perturbation is None:
            return Losses(clean, clean, None, features)
        if not perturbation.rho:
            return Losses(clean, clean, clean, features)
        if not self.on_pixels:
            moved = changed + perturbation.epsilon(lambda h: entropies(h).mean(), changed.detach())
            perturbed = entropies(moved.relu() if self.clamp else moved)
        mixed = (1 - perturbation.alpha) * clean + perturbation.alpha * perturbed
        return Losses(mixed, clean, perturbed, features)
