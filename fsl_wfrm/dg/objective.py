"""The label loss of every algorithm: cross-entropy, mixed with that of the worst neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fsl_wfrm.dg.batches import Batch
from fsl_wfrm.dg.network import Network
from fsl_wfrm.risk import Perturbation


@dataclass(frozen=True)
class Losses:
    """Each of the first three has one entry for each source of the batch."""

    mixed: Tensor
    """(1 − α)·clean + α·perturbed: what an algorithm minimises."""
    clean: Tensor
    perturbed: Tensor | None
    features: Tensor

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

    def __call__(self, network: Network, batch: Batch) -> Losses:
        perturbation = self.perturbation
        if perturbation is not None and perturbation.rho and self.on_pixels:
            with network.keeping_statistics():

                def loss(images: Tensor) -> Tensor:
                    with network.rewinding():
                        return network.plain_loss(batch.showing(images))

                epsilon = perturbation.epsilon(loss, batch.images.detach())
                with network.rewinding():
                    perturbed = network.cross_entropies(network(batch.images + epsilon), batch)

        features = network(batch.images)
        clean = network.cross_entropies(features, batch)
        if perturbation is None:
            return Losses(clean, clean, None, features)
        if not perturbation.rho:
            return Losses(clean, clean, clean, features)
        if not self.on_pixels:
            moved = features + perturbation.epsilon(
                lambda h: network.cross_entropies(h, batch).mean(), features.detach()
            )
            perturbed = network.cross_entropies(moved.relu() if self.clamp else moved, batch)
        mixed = (1 - perturbation.alpha) * clean + perturbation.alpha * perturbed
        return Losses(mixed, clean, perturbed, features)
