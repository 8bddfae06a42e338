"""Deep domain-adversarial image generation (Zhou et al., 2020).

A generator changes images so that they keep their label but lose their domain.

After a warm-up, the label loss is mixed with that of the changed images. Our generator pads with
zeros. The authors train with SGD at 5e-4 for 25 epochs, in batches of 16.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, descend
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.objective import Losses
from fsl_wfrm.errors import require_integer


@dataclass(frozen=True)
class DDAIG(Algorithm):
    strength: float = 0.3
    mix: float = 0.5
    """The generated images' weight in the label loss."""
    warm_up_epochs: float = 3.0
    channels: int = 64

    needs: ClassVar = "pixels"
    shares: ClassVar = ("mix",)

    def __post_init__(self) -> None:
        require_integer("The option channels", self.channels, 1)

    def least_sources(self) -> int:
        return 2

    def start(self, learner: Learner) -> None:
        learner.judge = learner.new_network([len(learner.sources)])
        learner.generator = Generator(self.channels)
        learner.judge_optimiser = learner.optimiser_of(learner.judge)
        learner.generator_optimiser = learner.optimiser_of(learner.generator)

    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        network, judge = learner.network, learner.judge
        with network.keeping_statistics(), judge.keeping_statistics():
            changed = self._changed(learner, batch)
            loss = network.plain_loss(changed) - judge.plain_loss(changed.labelled_by_source())
        descend(learner.generator_optimiser, loss)

        losses = learner.losses(batch)
        loss = losses.mixed.mean()
        if step >= self.warm_up_epochs * learner.epoch:
            with torch.no_grad():
                changed = self._changed(learner, batch)
            loss = loss.lerp(learner.losses(changed).mixed.mean(), self.mix)
        descend(learner.optimiser, loss)
        descend(learner.judge_optimiser, judge.plain_loss(batch.labelled_by_source()))
        return losses

    def _changed(self, learner: Learner, batch: Batch) -> Batch:
        return batch.showing(batch.images + self.strength * learner.generator(batch.images))


class Generator(nn.Module):
    """[B, 3, H, W] images to changes of the same shape, between −1 and 1."""

    def __init__(self, channels: int) -> None:
        super().__init__()

        def unit(inputs: int, size: int) -> nn.Module:
            # Dassl pads by reflection, whose gradient varies from run to run on a GPU.
            convolution = nn.Conv2d(inputs, channels, size, padding=size // 2, bias=False)
            return nn.Sequential(convolution, nn.InstanceNorm2d(channels))

        self.stem = nn.Sequential(unit(3, 3), nn.ReLU())
        self.blocks = nn.ModuleList(
            nn.Sequential(unit(channels, 3), nn.ReLU(), unit(channels, 3)) for _ in range(3)
        )
        self.out = nn.Sequential(unit(2 * channels, 1), nn.ReLU(), nn.Conv2d(channels, 3, 1))

    def forward(self, images: Tensor) -> Tensor:
        x = self.stem(images)
        for block in self.blocks:
            x = x + block(x)
        context = x.mean(dim=(2, 3), keepdim=True).expand_as(x)
        return torch.tanh(self.out(torch.cat([x, context], dim=1)))
