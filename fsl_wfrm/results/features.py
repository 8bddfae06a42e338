"""Features in a form that is small enough for a line of the log, and their layout in a plane."""

from collections.abc import Sequence
from typing import Any

import numpy as np

NAMED_CLASSES = 10
"""As many as a plot can tell apart by colour."""
_COMPONENTS = 32


def principal_components(features: np.ndarray, labels: Sequence[int]) -> dict[str, Any]:
    """The first two are PCA's plot, and t-SNE starts from them all."""
    sample = features.astype(np.float64)
    left, spread, _ = np.linalg.svd(sample - sample.mean(axis=0), full_matrices=False)
    return {"labels": list(labels), "components": rounded((left * spread)[:, :_COMPONENTS], 3)}


def rounded(rows: np.ndarray, digits: int) -> list[list[float]]:
    return [[float(f"{value:.{digits}g}") for value in row] for row in rows]


def project(components: Sequence[Sequence[float]], projection: str) -> np.ndarray:
    """[images, 2], from principal components."""
    points = np.pad(np.array(components), ((0, 0), (0, 1)))  # One image has just one component.
    if projection == "pca" or len(points) < 5 or not points.any():
        return points[:, :2]
    from sklearn.manifold import TSNE  # Slow to import.

    return np.asarray(
        TSNE(perplexity=min(30, len(points) / 4), random_state=0).fit_transform(points)
    )
