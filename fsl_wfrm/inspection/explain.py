"""Which parts of an image its label rests on, found by hiding them in turn."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.backbones import Encoder
from fsl_wfrm.images.pixels import Pixels
from fsl_wfrm.model.model import Predictor
from fsl_wfrm.model.predict import Floats
from fsl_wfrm.runtime.devices import own_modes

REGIONS = 8
_LEAST_GRID = 6
_ROUNDS = 10


def heat(predictor: Predictor, pixels: Pixels) -> Floats:
    """`heat_map`, for code that knows nothing of torch."""
    return heat_map(predictor, torch.tensor(pixels)).numpy()


def heat_map(predictor: Predictor, pixels: Tensor) -> Tensor:
    """[grid, grid] evidence for the label of one uint8 [size, size, 3] image.

    Patches that the backbone finds alike form a region, which tends to be an object or a part of
    one. A region's evidence is what the label's log-odds lose when it is hidden, for its size.
    """
    with own_modes(predictor.device), torch.no_grad():
        image = predictor.encoder.normalise(pixels[None])
        regions = _regions(_patches(predictor.encoder, image).cpu())
        grid = math.isqrt(regions.shape[1])
        masks = F.interpolate(
            regions.view(-1, 1, grid, grid), image.shape[2:], mode="nearest-exact"
        )
        # Normalised, zero is the mean colour of the backbone's training images.
        images = torch.cat([image, image * (1 - masks.to(image.device))])
    logits = torch.cat([predictor.outputs(b)["logits"] for b in images.split(predictor.batch_size)])
    label = logits[0].argmax()
    odds = logits[:, label] - logits.index_fill(1, label, -math.inf).logsumexp(dim=1)
    return (((odds[0] - odds[1:]) / regions.sum(dim=1).sqrt()) @ regions).view(grid, grid)


def _patches(encoder: Encoder, image: Tensor) -> Tensor:
    """[grid², D] at the greatest depth that still has a useful grid, or else plain colours."""
    _, tokens = encoder.by_depth(image, range(1, encoder.depth + 1))
    for _, patches in (tokens[depth] for depth in sorted(tokens, reverse=True)):
        grid = math.isqrt(patches.shape[1])
        if grid >= _LEAST_GRID and grid**2 == patches.shape[1]:
            return patches[0]
    return F.adaptive_avg_pool2d(image[0].cpu(), 8).flatten(1).T


def _regions(patches: Tensor) -> Tensor:
    """[regions, grid²] of ones and zeros, by k-means from evenly spaced patches."""
    unit = F.normalize(patches - patches.mean(dim=0))
    centres = unit[torch.linspace(0, len(unit) - 1, REGIONS + 2)[1:-1].long()]
    for _ in range(_ROUNDS):
        members = F.one_hot((unit @ centres.T).argmax(dim=1)).T.to(unit.dtype)
        members = members[members.any(dim=1).bool()]
        centres = F.normalize(members @ unit)
    return members
