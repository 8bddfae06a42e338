"""Scoring a frozen extractor on a target with classes of its own, as Feature-Critic does."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.metrics import make_scorer, precision_score
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

from fsl_wfrm.dg.domains.batches import Split
from fsl_wfrm.errors import InputError

_COSTS = [1, 10, 100, 1000]
_GRID = [
    {"kernel": ["linear"], "C": _COSTS},
    {"kernel": ["rbf"], "C": _COSTS, "gamma": [1e-3, 1e-4]},
]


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
    if (np.bincount(target.data.domain.labels[target.parts.train]) >= 2).sum() < 2:
        raise InputError(
            f'The target "{target.name}" has too few images to cross-validate an SVM. At least '
            "two classes need two images to fit on, beside those that are scored."
        )
