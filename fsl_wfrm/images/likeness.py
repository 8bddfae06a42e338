"""Which images show the same thing, from their pixels alone."""

import hashlib

from fsl_wfrm.images.pixels import Pixels


def image_digest(pixels: Pixels) -> str:
    """Enough to recognise the very same pixels, and too little to recover any."""
    return hashlib.sha256(pixels.tobytes()).hexdigest()[:16]
