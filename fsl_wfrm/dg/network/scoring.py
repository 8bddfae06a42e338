"""A network's features and accuracy on part of a domain.

A target with classes of its own gets an SVM or a KNN on those features, as in Feature-Critic.
"""

import warnings
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import make_scorer, precision_score
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from torch import Tensor

from fsl_wfrm.dg.domains.batches import Split
from fsl_wfrm.dg.domains.domain import Rows, generator
from fsl_wfrm.dg.network.network import Network
from fsl_wfrm.errors import DivergenceError, InputError
from fsl_wfrm.images.augment import Augmentation
from fsl_wfrm.results.features import principal_components
from fsl_wfrm.runtime.parallel import map_ahead

_PLOTTED_IMAGES = 500
_COSTS = [1, 10, 100, 1000]
_GRID = [
    {"kernel": ["linear"], "C": _COSTS},
    {"kernel": ["rbf"], "C": _COSTS, "gamma": [1e-3, 1e-4]},
]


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


def sampled_components(features: Tensor, labels: Tensor) -> dict[str, Any]:
    rows = np.sort(generator("features").permutation(len(labels))[:_PLOTTED_IMAGES])
    return principal_components(features.cpu().numpy()[rows], labels.numpy()[rows].tolist())


def svm(features: np.ndarray, labels: np.ndarray) -> Any:
    """On unscaled features, tuned by cross-validation among them."""
    precision = make_scorer(precision_score, average="macro", zero_division=0)
    folds = min(5, np.sort(np.bincount(labels))[-2])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class|The number of unique classes")
        return GridSearchCV(SVC(), _GRID, scoring=precision, cv=int(folds)).fit(features, labels)


def knn(features: np.ndarray, labels: np.ndarray) -> Any:
    return KNeighborsClassifier(min(5, len(labels)), metric="cosine").fit(features, labels)


CLASSIFIERS: dict[str, Callable[[np.ndarray, np.ndarray], Any]] = {"svm": svm, "knn": knn}


def require_enough_to_fit(target: Split) -> None:
    if (np.bincount(target.data.domain.labels[target.train]) >= 2).sum() < 2:
        raise InputError(
            f'The target "{target.name}" has too few images to cross-validate an SVM. At least '
            "two classes need two images to fit on, beside those that are scored."
        )
