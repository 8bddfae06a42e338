"""Deep domain-adversarial image generation (Zhou et al., 2020).

A generator changes images so that they keep their label but lose their domain.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, Setup, descend
from fsl_wfrm.dg.batches import Batch
from fsl_wfrm.dg.objective import Losses
from fsl_wfrm.errors import require_integer


@dataclass(frozen=True)
class DDAIG(Algorithm):
    strength: float = 0.3
    mix: float = 0.5
    """The generated images' weight in the label loss."""
    warm_up_epochs: float = 3.0
    channels: int = 64

    shares: ClassVar = ("mix",)

    def __post_init__(self) -> None:
        require_integer("The option channels", self.channels, 1)

    def start(self, setup: Setup) -> Learner:
        return _DDAIGLearner(self, setup)

    def least_sources(self) -> int:
        return 2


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


class _DDAIGLearner(Learner):
    def __init__(self, settings: DDAIG, setup: Setup) -> None:
        super().__init__(setup)
        self.settings, self.warm_up = settings, settings.warm_up_epochs * setup.epoch
        self.judge = setup.new_network([len(setup.sources)])
        self.generator = Generator(settings.channels)
        self.judge_optimiser = self.optimiser_of(self.judge)
        self.generator_optimiser = self.optimiser_of(self.generator)

    def step(self, batch: Batch, step: int) -> Losses:
        network, judge = self.network, self.judge
        with network.keeping_statistics(), judge.keeping_statistics():
            changed = self._changed(batch)
            loss = network.plain_loss(changed) - judge.plain_loss(changed.labelled_by_source())
        descend(self.generator_optimiser, loss)

        losses = self.objective(network, batch)
        loss = losses.mixed.mean()
        if step >= self.warm_up:
            with torch.no_grad():
                changed = self._changed(batch)
            loss = loss.lerp(self.objective(network, changed).mixed.mean(), self.settings.mix)
        descend(self.optimiser, loss)
        descend(self.judge_optimiser, judge.plain_loss(batch.labelled_by_source()))
        return losses

    def _changed(self, batch: Batch) -> Batch:
        return batch.showing(batch.images + self.settings.strength * self.generator(batch.images))
