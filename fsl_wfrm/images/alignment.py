"""How well two thumbnails match, once one is mirrored, turned and stretched onto the other.

Shapes: N images, P pairs of them, K sampled points. Coordinates run from −1 to 1.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

Floats = NDArray[np.float32]
Rows = NDArray[np.int_]
Maps = NDArray[np.int8]

SIDE = 64
_BLOCK = 256


def _points(side: int, extent: float) -> Floats:
    """[3, K]: a grid's x, y and 1, without the corners, which turning an image fills in."""
    y, x = np.meshgrid(*[np.linspace(-1, 1, side)] * 2, indexing="ij")
    inside = x**4 + y**4 <= 1
    return np.array([extent * x[inside], extent * y[inside], np.ones(inside.sum())], np.float32)


def _pose(mirror: int, degrees: int) -> list[list[float]]:
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return [[mirror * cos, -sin, 0], [mirror * sin, cos, 0], [0, 0, 1]]


# The hashes in model files depend on the outline's points, and on the coarse band below.
_OUTLINE, _MIDDLE, _FINE = _points(14, 0.8), _points(26, 0.85), _points(48, 0.85)
_POSES = np.array(
    [_pose(m, turn + tilt) for m in (1, -1) for turn in (0, 90, 180, 270) for tilt in (0, -11, 11)],
    np.float32,
)


class Details:
    """Thumbnails in three bands of detail, each with its local contrast evened out."""

    def __init__(self, thumbnails: Sequence[NDArray[np.uint8]]) -> None:
        count = len(thumbnails)
        self._coarse, self._middle, self._fine = np.empty((3, count, SIDE, SIDE), np.int8)
        self.fineness = np.empty(count)
        """[N]: a number that an image shares with its copies, roughly, whatever their pose."""
        self.outlines = np.empty((count, _OUTLINE.shape[1]), np.float32)
        """[N, K] of length 1: the coarse band, as the image stands."""
        for start in range(0, count, _BLOCK):
            rows = np.arange(start, min(start + _BLOCK, count))
            grey = np.array(thumbnails[start : start + _BLOCK], np.float32)
            self._coarse[rows], coarse = _band(grey, 2.2, 6, 8)
            self._middle[rows], middle = _band(grey, 1.2, 4, 6)
            self._fine[rows], _ = _band(grey, 0.5, 2, 4)
            self.fineness[rows] = middle / (coarse + 1e-6)
            self.outlines[rows] = _unit(_sample(self._coarse, rows, _OUTLINE[None, :2]))

    def posed(self, rows: Rows) -> Floats:
        """[rows, poses, K]: their outlines, mirrored and turned in every way that is tried."""
        points = np.concatenate(_POSES[:, :2] @ _OUTLINE, axis=1)
        values = _sample(self._coarse, rows, points[None])
        return _unit(values.reshape(len(rows), len(_POSES), -1))

    def match(self, one: Rows, other: Rows) -> Floats:
        """[P]: the correlation of each pair's fine detail, from the pose of the best outline."""
        matches = np.empty(len(one), np.float32)
        for start in range(0, len(one), _BLOCK):
            part = slice(start, start + _BLOCK)
            moved, fixed = one[part], other[part]
            likeness = np.einsum("pqk,pk->pq", self.posed(moved), self.outlines[fixed])
            warps = _POSES[likeness.argmax(axis=1)]
            warps = _refine(self._coarse, fixed, moved, warps, _OUTLINE, steps=4)
            warps = _refine(self._middle, fixed, moved, warps, _MIDDLE, steps=3)
            target = _unit(_sample(self._fine, fixed, _FINE[None, :2]))
            aligned = _unit(_sample(self._fine, moved, warps[:, :2] @ _FINE))
            matches[part] = (target * aligned).sum(axis=1)
        return matches


def _band(grey: Floats, low: float, high: float, around: float) -> tuple[Maps, Floats]:
    """The detail between two blurs, over its strength nearby. Also each image's mean energy."""

    def blur(images: Floats, sigma: float) -> Floats:
        return np.asarray(gaussian_filter(images, (0, sigma, sigma), truncate=2.5))

    detail = blur(grey, low) - blur(grey, high)
    energy = blur(detail**2, around)
    mean = energy.mean(axis=(1, 2))
    # The floor keeps the noise of blank areas from counting as much as real detail.
    even = detail / np.sqrt(energy + 0.1 * mean[:, None, None] + 0.02)
    return np.rint(25 * even).clip(-127, 127).astype(np.int8), mean


def _refine(maps: Maps, fixed: Rows, moved: Rows, warps: Floats, at: Floats, steps: int) -> Floats:
    """Better [P, 3, 3] affine warps, by inverse compositional Lucas-Kanade steps."""

    def shifted(x: float, y: float) -> Floats:
        return _sample(maps, fixed, at[None, :2] + np.array([[x], [y]], np.float32))

    target, half = shifted(0, 0), 1 / SIDE
    scale = 2 * half * (target.std(axis=1) * at.shape[1] ** 0.5 + 1e-3)
    slopes = shifted(half, 0) - shifted(-half, 0), shifted(0, half) - shifted(0, -half)
    jacobian = np.concatenate([s[:, None] * at for s in slopes], axis=1) / scale[:, None, None]
    hessian = jacobian @ jacobian.transpose(0, 2, 1)
    # Stripes say nothing about a shift along them, so the steps are damped.
    damping = 0.003 * np.trace(hessian, axis1=1, axis2=2) + 1e-6
    hessian += damping[:, None, None] * np.eye(6, dtype=np.float32)
    descent, target = np.linalg.inv(hessian) @ jacobian, _unit(target)
    for _ in range(steps):
        current = _unit(_sample(maps, moved, warps[:, :2] @ at))
        agreement = (current * target).sum(axis=1, keepdims=True).clip(0.5, 1)
        step = (descent @ (current / agreement - target)[..., None]).reshape(-1, 2, 3)
        warps = warps - warps[:, :, :2] @ step
    return warps


def _sample(maps: Maps, rows: Rows, points: Floats) -> Floats:
    """[P, K] bilinear values at [P or 1, 2, K] points. It is much quicker than SciPy's."""
    places = np.clip((points + 1) * (SIDE / 2) - 0.5, 0, SIDE - 1.001)
    corners = places.astype(np.int32)
    right, down = (places - corners.astype(np.float32)).transpose(1, 0, 2)
    first = (rows[:, None] * SIDE + corners[:, 1]) * SIDE + corners[:, 0]
    a, b, c, d = (maps.take(first + step).astype(np.float32) for step in (0, 1, SIDE, SIDE + 1))
    above, below = a + (b - a) * right, c + (d - c) * right
    return np.asarray(above + (below - above) * down)


def _unit(values: Floats) -> Floats:
    centred = values - values.mean(axis=-1, keepdims=True)
    return np.asarray(centred / (np.linalg.norm(centred, axis=-1, keepdims=True) + 1e-3))
