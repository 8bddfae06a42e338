"""What a trial keeps for the report's plots, small enough for a line of the log."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsl_wfrm.dg.trainer import Trained
from fsl_wfrm.episodes.domains.domain import generator

_POINTS = 100
_IMAGES, _COMPONENTS = 500, 32


def curves(trained: Trained, steps: range) -> dict[str, Any]:
    """The history's means over up to 100 stretches, each placed at its last step."""
    stretches = trained.history.tensor_split(min(_POINTS, len(steps)))
    means = torch.stack([stretch.mean(dim=0) for stretch in stretches])
    clean, perturbed, norm = _rounded(means.T.numpy(), 5)
    return {
        "step": (steps.start + np.cumsum([len(stretch) for stretch in stretches])).tolist(),
        "clean_loss": clean,
        "perturbed_loss": perturbed if all(map(math.isfinite, perturbed)) else None,
        "weight_norm": norm,
        "validation_step": list(trained.validations),
        "validation": list(trained.validations.values()),
    }


def principal_components(features: Tensor, labels: Tensor) -> dict[str, Any]:
    """Of a sample of the features. The first two are PCA's plot, and t-SNE starts from them all."""
    rows = np.sort(generator("features").permutation(len(labels))[:_IMAGES])
    sample = features.cpu().double().numpy()[rows]
    left, spread, _ = np.linalg.svd(sample - sample.mean(axis=0), full_matrices=False)
    components = (left * spread)[:, :_COMPONENTS]
    return {"labels": labels.numpy()[rows].tolist(), "components": _rounded(components, 3)}


def _rounded(rows: np.ndarray, digits: int) -> list[list[float]]:
    return [[float(f"{value:.{digits}g}") for value in row] for row in rows]
