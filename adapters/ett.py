"""Efficient Transformer Tuning (Xu et al., TMLR 2022): attentive prefixes and residual offsets.

Shapes: N classes, D channels, L blocks, H heads.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_wfrm.adapters.adapter import AdapterState, Setup, class_means
from fsl_wfrm.backbones.adaptation import Adaptation
from fsl_wfrm.backbones.encoder import Encoder
from fsl_wfrm.backbones.vit import ViTEncoder


@dataclass(frozen=True)
class ETT:
    """The settings of the regulariser, which keeps each prefix close to where it started."""

    penalty_weight: float = 0.1
    projector_width: int = 64
    teacher_temperature: float = 0.04
    student_temperature: float = 0.1
    centre_momentum: float = 0.9

    def lacks(self, encoder: Encoder) -> str | None:
        return None if isinstance(encoder, ViTEncoder) else "a plain ViT with a class token"

    def start(self, setup: Setup) -> "ETTState":
        vit = setup.encoder
        assert isinstance(vit, ViTEncoder)
        attended = setup.map_images(lambda images: vit.attended_patches(vit.embed(images)))
        initial_prefix = class_means(attended, setup.labels, setup.way)
        return ETTState(self, initial_prefix, setup.depth, setup.heads, setup.generator)


class ETTState(AdapterState):
    initial_prefix: Tensor
    centre: Tensor

    def __init__(
        self,
        settings: ETT,
        initial_prefix: Tensor,
        depth: int,
        heads: int,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        width = initial_prefix.shape[1]
        self.settings = settings
        self.heads = heads
        self.offsets = nn.Parameter(torch.zeros(depth, 2, width))
        self.prefix = nn.Parameter(initial_prefix.clone())
        self.prefix_mlp = nn.Sequential(
            seeded_linear(width, width // 2, generator),
            nn.Tanh(),
            seeded_linear(width // 2, 2 * depth * width, generator),
        )
        self.projector = seeded_linear(width, settings.projector_width, generator)
        self.register_buffer("initial_prefix", initial_prefix)
        self.register_buffer("centre", torch.zeros(settings.projector_width))

    def forward(self) -> Adaptation:
        prefixes = self.prefix_mlp(self.prefix).unflatten(1, (len(self.offsets), 2, self.heads, -1))
        # [N, L, 2, H, D/H] to [L, 2, H, N, D/H]
        return Adaptation(prefixes=prefixes.permute(1, 2, 3, 0, 4), offsets=self.offsets)

    def penalty(self) -> Tensor:
        settings = self.settings
        with torch.no_grad():
            teacher = self.projector(F.normalize(self.initial_prefix, dim=1)) - self.centre
            target = (teacher / settings.teacher_temperature).softmax(dim=1)
            self.centre.lerp_(target.mean(dim=0), 1 - settings.centre_momentum)
        student = self.projector(F.normalize(self.prefix, dim=1)) / settings.student_temperature
        return settings.penalty_weight * F.cross_entropy(student, target)


def seeded_linear(inputs: int, outputs: int, generator: torch.Generator) -> nn.Linear:
    """PyTorch's default initialisation, drawn on the CPU so that every device starts alike."""
    layer = nn.Linear(inputs, outputs, device="meta").to_empty(device="cpu")
    for parameter in (layer.weight, layer.bias):
        nn.init.uniform_(parameter, -(inputs**-0.5), inputs**-0.5, generator=generator)
    return layer
