"""EISNet (Wang et al., 2020): label, jigsaw and triplet losses on one feature.

The jigsaw's 30 orders of 3×3 tiles are chosen greedily to be far apart. The triplets are semi-hard,
against the queue of a momentum copy. As in the authors' code, that copy stays in evaluation mode,
and a batch's keys are queued before its loss. They train with SGD at 1e-3 and decay 2e-5, for 100
epochs in batches of 64.
"""

from dataclasses import dataclass
from functools import cache
from itertools import permutations
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms.functional import rgb_to_grayscale

from fsl_wfrm.dg.algorithms.base import Algorithm, Learner, descend
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.objective import Losses
from fsl_wfrm.errors import require_integer
from fsl_wfrm.runtime.devices import upload

PERMUTATIONS = 30


@dataclass(frozen=True)
class EISNet(Algorithm):
    jigsaw_weight: float = 0.7
    triplet_weight: float = 0.5
    unshuffled: float = 0.9
    """The chance that an image is left whole before its permutation is drawn."""
    margin: float = 2.0
    momentum: float = 0.999
    queue: int = 1024
    negatives: int = 256
    grey: float = 0.1
    """The chance that a tile loses its colour."""

    needs: ClassVar = "pixels"
    shares: ClassVar = ("unshuffled", "momentum", "grey")

    def __post_init__(self) -> None:
        require_integer("The option queue", self.queue, 1)

    def start(self, learner: Learner) -> None:
        width = learner.network.width
        learner.jigsaw, learner.embed = nn.Linear(width, PERMUTATIONS + 1), nn.Linear(width, 128)
        learner.optimiser.add_param_group(
            {"params": [*learner.jigsaw.parameters(), *learner.embed.parameters()]}
        )
        learner.follower = nn.Sequential(
            learner.new_network(learner.network.ways), nn.Linear(width, 128)
        )
        learner.follower.load_state_dict(self._leader(learner).state_dict())
        learner.register_buffer("orders", tile_orders().clone())
        learner.register_buffer("queue", torch.zeros(self.queue, 128))
        learner.register_buffer("queue_labels", torch.full((self.queue,), -1))

    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        labels, device = learner.network.class_numbers(batch), batch.images.device
        puzzles = torch.randint(PERMUTATIONS + 1, labels.shape)
        puzzles = upload(puzzles * (torch.rand(labels.shape) >= self.unshuffled), device)
        keys = self._keys(learner, batch)
        # As in the authors' code, the keys are queued before their own loss.
        learner.queue = torch.cat([learner.queue, keys])[-self.queue :]
        queued = torch.cat([learner.queue_labels, upload(labels, device)])
        learner.queue_labels = queued[-self.queue :]

        images = batch.images
        if self.grey:
            images = grey_tiles(images, upload(torch.rand(len(images), 3, 3) < self.grey, device))
        losses = learner.losses(batch.showing(shuffle_tiles(images, learner.orders[puzzles])))
        jigsaw = F.cross_entropy(learner.jigsaw(losses.features), puzzles)
        anchors = F.normalize(learner.embed(losses.features))
        triplet = triplet_loss(anchors, keys, labels, learner.queue, learner.queue_labels, self)
        loss = self.jigsaw_weight * jigsaw + self.triplet_weight * triplet
        descend(learner.optimiser, losses.mixed.mean() + loss)
        return losses

    @torch.no_grad()
    def _keys(self, learner: Learner, batch: Batch) -> Tensor:
        follower, leader = learner.follower.eval(), self._leader(learner)
        for slow, fast in zip(follower.parameters(), leader.parameters(), strict=True):
            slow.lerp_(fast, 1 - self.momentum)
        return F.normalize(follower(batch.images))

    def _leader(self, learner: Learner) -> nn.Module:
        return nn.Sequential(learner.network, learner.embed)


@cache
def tile_orders() -> Tensor:
    """The identity, and then each time the first order that is farthest from all so far."""
    orders = np.array(list(permutations(range(9))), np.int8)
    chosen, nearest = [orders[0]], np.full(len(orders), 9)
    for _ in range(PERMUTATIONS):
        nearest = np.minimum(nearest, (orders != chosen[-1]).sum(axis=1))
        chosen.append(orders[nearest.argmax()])
    return torch.from_numpy(np.array(chosen, np.int64))


def grey_tiles(images: Tensor, chosen: Tensor) -> Tensor:
    """`chosen` is [B, 3, 3]: which tiles of each image. Pixels left over keep their colour."""
    side, spare = divmod(images.shape[-1], 3)
    mask = (
        chosen[:, :, None, :, None].expand(-1, 3, side, 3, side).reshape(-1, 1, 3 * side, 3 * side)
    )
    return torch.where(F.pad(mask, (0, spare, 0, spare)), rgb_to_grayscale(images), images)


def shuffle_tiles(images: Tensor, orders: Tensor) -> Tensor:
    """Place i of each image's 3×3 grid gets tile `orders[:, i]`. Pixels left over stay."""
    count, channels, size, _ = images.shape
    side = size // 3
    grid = images[..., : 3 * side, : 3 * side]
    tiles = grid.reshape(count, channels, 3, side, 3, side).permute(0, 2, 4, 1, 3, 5).flatten(1, 2)
    tiles = tiles[torch.arange(count, device=images.device)[:, None], orders].unflatten(1, (3, 3))
    shuffled = images.clone()
    shuffled[..., : 3 * side, : 3 * side] = tiles.permute(0, 3, 1, 4, 2, 5).reshape(grid.shape)
    return shuffled


def triplet_loss(
    anchors: Tensor,
    keys: Tensor,
    labels: Tensor,
    queue: Tensor,
    queue_labels: Tensor,
    settings: EISNet,
) -> Tensor:
    """Over semi-hard triplets of unit vectors. A queue label of −1 marks an empty place.

    `labels` are on the CPU, because finding the pairs on a GPU would wait for it.
    """
    mates = (labels[:, None] == labels).fill_diagonal_(False)
    anchor, positive = upload(mates.nonzero().T, anchors.device)
    labels = upload(labels, anchors.device)
    near = (2 - 2 * anchors @ keys.T)[anchor, positive, None]
    far = (2 - 2 * anchors @ queue.T)[anchor]
    chosen = (queue_labels >= 0) & (queue_labels != labels[anchor, None])
    chosen &= (near < far) & (far < near + settings.margin)
    if settings.negatives < len(queue):
        lots = torch.rand_like(far).masked_fill(~chosen, -1).topk(settings.negatives).indices
        chosen &= torch.zeros_like(chosen).scatter(1, lots, True)
    total: Tensor = ((near - far + settings.margin) * chosen).sum()
    return total / chosen.sum().clamp(min=1)
