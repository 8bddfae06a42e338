"""A network's features and accuracy on part of a domain."""

from contextlib import closing

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.dg.domains.batches import Split
from fsl_wfrm.dg.domains.domain import Rows
from fsl_wfrm.dg.network.network import Network
from fsl_wfrm.errors import DivergenceError
from fsl_wfrm.images.augment import Augmentation
from fsl_wfrm.runtime.parallel import map_ahead


@torch.no_grad()
def features_of(
    network: Network, split: Split, rows: Rows, augmentation: Augmentation | None = None
) -> Tensor:
    """[len(rows), width]. Leaves the network in evaluation mode."""
    network.eval()
    pixels = 2**19 if network.device.type == "cpu" else 2**22
    size = max(1, min(256, pixels // split.data.pixels.shape[1] ** 2))
    size = size if split.data.features is None else 4096
    chunks = (rows[start : start + size] for start in range(0, len(rows), size))

    def read(chunk: Rows) -> Tensor:
        if augmentation is None:
            return split.images(chunk, None)
        # Each image has its own draw, so that the device's batch size changes nothing.
        return torch.cat([split.images(np.array([r]), augmentation, "val", r) for r in chunk])

    with closing(map_ahead(read, chunks)) as batches:
        features = torch.cat([network(network.extractor.scale(images)) for images in batches])
    if not features.isfinite().all():
        raise DivergenceError("The features are not finite. Lower --lr or --rho.")
    return features


@torch.no_grad()
def count_correct(network: Network, features: Tensor, labels: Tensor, source: int = 0) -> int:
    head = network.head(source)
    guesses = torch.cat([head(chunk).argmax(dim=1) for chunk in features.split(4096)])
    return int((guesses.cpu() == labels).sum())


@torch.no_grad()
def loss_on(
    network: Network, split: Split, rows: Rows, source: int, augmentation: Augmentation | None
) -> float:
    """The mean cross-entropy, by the head of `source`."""
    logits = network.head(source)(features_of(network, split, rows, augmentation))
    return F.cross_entropy(logits.cpu(), split.labels(rows)).item()


def accuracy_on(
    network: Network,
    split: Split,
    rows: Rows,
    source: int = 0,
    augmentation: Augmentation | None = None,
) -> float:
    """In percent, by the head of `source`."""
    features = features_of(network, split, rows, augmentation)
    return 100 * count_correct(network, features, split.labels(rows), source) / len(rows)
