"""Which unlabelled images would teach a model the most."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.images.likeness import image_digest
from fsl_wfrm.model.predict import Prediction

_MOST_COMPARED = 4000


def suggest(pool: Iterable[Prediction], known: Collection[str], count: int) -> list[Prediction]:
    """The most useful first, without copies or the images whose digests are `known`."""
    distinct: dict[str, Prediction] = {}
    for row in pool:
        if (digest := image_digest(row.pixels)) not in known:
            distinct.setdefault(digest, replace(row, pixels=np.empty(0, np.uint8)))
    if not (rows := list(distinct.values())):
        return []
    probabilities, features = (
        torch.from_numpy(np.stack([row.outputs[key] for row in rows]))
        for key in ("probabilities", "features")
    )
    return [rows[index] for index in most_useful(probabilities, features, count)]


def most_useful(probabilities: Tensor, features: Tensor, count: int) -> list[int]:
    """Rows, best first, by greedy facility location with each image weighed by its doubt.

    An image is covered as far as it resembles one that is chosen. Each choice covers the most doubt
    that is left, so it is typical of many doubtful images and unlike the choices before it.
    """
    best, second = probabilities.topk(2).values.T
    doubt, unit = 1 - (best - second), F.normalize(features)
    rows = doubt.argsort(descending=True, stable=True)[: max(count, _MOST_COMPARED)]
    doubt, centred = doubt[rows], F.normalize(unit[rows] - unit.mean(dim=0))
    likeness, covered = centred @ centred.T, torch.zeros(len(rows))
    chosen: list[int] = []
    for _ in range(min(count, len(rows))):
        gains = (likeness - covered).clamp_(min=0) @ doubt
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        covered = covered.maximum(likeness[chosen[-1]])
    return [int(rows[index]) for index in chosen]
