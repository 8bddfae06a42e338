"""Features in a form that is small enough for a line of the log."""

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
