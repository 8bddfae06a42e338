"""Fresh views of the support images at each step."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.errors import require_between

DRAWS = 7
GEOMETRY = slice(3, 7)
"""Of a view's draws, after three for colour: its width and height, then its place."""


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
    flip: float = 0.0
    """The chance that a step mirrors all its views."""
    skip: float = 0.0
    """The chance that a step leaves all its images as they are."""

    def __post_init__(self) -> None:
        for name in ("crop", "translation", "brightness", "saturation", "contrast", "flip", "skip"):
            require_between(name, getattr(self, name), 0, 1)

    def draw(self, steps: int, images: int, generator: torch.Generator) -> list[Tensor]:
        """For each step, a row for each view, with row r for image r mod `images`.

        A row has DRAWS values in [−1, 1]. Two more may follow: 1 to flip, and 1 to skip.
        """
        draws = 2 * torch.rand(steps, images, DRAWS, generator=generator) - 1
        if self.flip or self.skip:
            coins = torch.rand(steps, 1, 2, generator=generator)
            coins = coins < torch.tensor([self.flip, self.skip])
            draws = torch.cat([draws, coins.expand(-1, images, -1)], dim=2)
        return list(draws)

    def apply(self, pixels: Tensor, draws: Tensor) -> Tensor:
        """Views of normalised [B, 3, size, size] images, from a row of draws each.

        Nothing here is random, so a chunk that is replayed sees the same views.
        """
        if draws.shape[1] == DRAWS:
            return self._changed(pixels, draws)
        flipped, skipped = draws.T[DRAWS:, :, None, None, None] > 0
        return pixels.where(skipped, self._changed(pixels.flip(3).where(flipped, pixels), draws))

    def windows(self, draws: Tensor) -> tuple[Tensor, Tensor]:
        """[B, 2] each: the share of the width and height that a view shows, and its centre."""
        shrinking, places = draws[:, GEOMETRY].chunk(2, dim=1)
        sides = 1 - self.crop * (shrinking + 1) / 2
        return sides, (1 - sides + 2 * self.translation) * places

    def _changed(self, pixels: Tensor, draws: Tensor) -> Tensor:
        brightness, saturation, contrast = draws.T[:3, :, None, None, None]
        if self.brightness or self.saturation or self.contrast:
            pixels = pixels + self.brightness * brightness
            grey = pixels.mean(dim=1, keepdim=True)
            pixels = grey + (pixels - grey) * (1 + self.saturation * saturation)
            mean = pixels.mean(dim=(1, 2, 3), keepdim=True)
            pixels = mean + (pixels - mean) * (1 + self.contrast * contrast)
        if not (self.crop or self.translation):
            return pixels
        sides, centres = self.windows(draws)
        size = pixels.shape[-1]
        line = (2 * torch.arange(size, device=pixels.device, dtype=pixels.dtype) + 1) / size - 1
        across, down = (sides[..., None] * line + centres[..., None]).unbind(1)
        grid = torch.stack(torch.broadcast_tensors(across[:, None], down[..., None]), dim=-1)
        padding = "zeros" if self.translation else "border"
        return F.grid_sample(pixels, grid, padding_mode=padding, align_corners=False)
