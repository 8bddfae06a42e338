"""Cross-validation on a support set, in which an image is held out with all its copies."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fsl_wfrm.fewshot.methods.instant import distinct_rows
from fsl_wfrm.model.calibration import HeldOut, class_directions, nearness

FOLDS = 5

Fold = tuple[Tensor, Tensor]
"""A mask of the images to learn from, and the rows to score."""


def deal_folds(labels: Tensor, identities: Tensor) -> list[Fold]:
    """There are none if no class has an image to spare."""
    rows = distinct_rows(labels, identities)
    rows = rows[labels[rows].bincount()[labels[rows]] > 1]
    # Rows are grouped by class and in no meaningful order within it, so deal them like cards.
    dealt = (rows[start::FOLDS] for start in range(min(FOLDS, len(rows))))
    folds = [(~torch.isin(identities, identities[own]), own) for own in dealt]
    return [(seen, held_out) for seen, held_out in folds if seen.any()]


def cross_validate(
    folds: list[Fold], labels: Tensor, fit: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
) -> HeldOut:
    """`fit` learns from a mask and its labels, and gives every image's logits and embedding."""
    parts = []
    for seen, rows in folds:
        # A class whose only image is a copy of a held-out one drops out of this fold.
        present, own = labels[seen].unique(return_inverse=True)
        logits, embeddings = fit(seen, own)
        widened = logits.new_full((len(rows), int(labels.max()) + 1), -math.inf)
        widened[:, present] = logits[rows]
        means = class_directions(embeddings[seen], own, len(present))
        parts.append((widened, nearness(embeddings[rows], means), labels[rows]))
    return HeldOut(*map(torch.cat, zip(*parts, strict=True)))
