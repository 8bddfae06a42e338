"""Fresh views of the support images at each step."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.errors import require_between

DRAWS = 7


@dataclass(frozen=True)
class Views:
    """Every strength is the largest change, and 0 leaves images alone."""

    crop: float = 0.0
    """The share of each side that may be cut away."""
    translation: float = 0.0
    """As a share of the side. The gap takes the backbone's mean colour."""
    brightness: float = 0.0
    """Added to the normalised pixels."""
    saturation: float = 0.0
    contrast: float = 0.0
    clean_prototypes: bool = False
    """Score the views against the originals, at twice the cost, and not against each other."""

    def __post_init__(self) -> None:
        for name in ("crop", "translation", "brightness", "saturation", "contrast"):
            require_between(name, getattr(self, name), 0, 1)

    def apply(self, pixels: Tensor, draws: Tensor) -> Tensor:
        """Views of normalised [B, 3, size, size] images, from [B, DRAWS] values in [−1, 1].

        Nothing here is random, so a chunk that is replayed sees the same views.
        """
        brightness, saturation, contrast = draws.T[:3, :, None, None, None]
        if self.brightness or self.saturation or self.contrast:
            pixels = pixels + self.brightness * brightness
            grey = pixels.mean(dim=1, keepdim=True)
            pixels = grey + (pixels - grey) * (1 + self.saturation * saturation)
            mean = pixels.mean(dim=(1, 2, 3), keepdim=True)
            pixels = mean + (pixels - mean) * (1 + self.contrast * contrast)
        if not (self.crop or self.translation):
            return pixels
        sides = 1 - self.crop * (draws[:, 3:5] + 1) / 2
        centres = (1 - sides + 2 * self.translation) * draws[:, 5:7]
        size = pixels.shape[-1]
        line = (2 * torch.arange(size, device=pixels.device, dtype=pixels.dtype) + 1) / size - 1
        across, down = (sides[..., None] * line + centres[..., None]).unbind(1)
        grid = torch.stack(torch.broadcast_tensors(across[:, None], down[..., None]), dim=-1)
        padding = "zeros" if self.translation else "border"
        return F.grid_sample(pixels, grid, padding_mode=padding, align_corners=False)
