"""Wrong support labels, for measuring how well a method bears them."""

from collections.abc import Sequence

import numpy as np

from fsl_wfrm.errors import InputError, require_between


def require_attainable(share: float, shot: int | None) -> None:
    require_between("--label-noise", share, 0, 1)
    if shot is not None and share * shot > shot - 1 + 1e-9:
        raise InputError(
            f"One image of each class keeps its label, so with {shot} a class --label-noise is at "
            f"most {1 - 1 / shot:.4g}, not {share}. Lower it, or raise --shot."
        )


def mislabel(labels: Sequence[int], share: float, seed: int) -> tuple[int, ...]:
    """Move that share of the labels, each to any other class. One image of each class is spared.

    With one seed, the wrong labels of a smaller share are among those of a larger one.
    """
    random = np.random.RandomState(divmod(seed, 2**32))  # NumPy promises to keep this stream.
    noisy, way = np.array(labels), max(labels) + 1
    count = int(share * len(labels) + random.random_sample())  # Exact on average.
    order = random.permutation(len(labels))
    spared = order[np.unique(noisy[order], return_index=True)[1]]
    steps = random.randint(1, max(2, way), len(labels))
    chosen = random.permutation(np.setdiff1d(order, spared))[:count]
    noisy[chosen] = (noisy[chosen] + steps[chosen]) % way
    return tuple(noisy.tolist())
