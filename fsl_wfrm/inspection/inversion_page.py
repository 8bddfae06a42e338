"""`invert`'s results, as a table and as a self-contained page."""

import base64
import io
from collections.abc import Sequence
from html import escape

from PIL import Image

from fsl_wfrm.images.pixels import Pixels
from fsl_wfrm.inspection.inversion import Inverted, Reconstruction
from fsl_wfrm.report.tables import Table

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Worst-case features</title>
<style>
:root { color-scheme: light dark; font: 14px/1.4 system-ui, sans-serif; }
body { max-width: 60rem; margin: 1.5rem auto; padding: 0 1rem; }
section { display: grid; grid-template-columns: repeat(4, 1fr); gap: 1rem; margin: 1.5rem 0; }
figure { margin: 0; overflow-wrap: anywhere; }
img { display: block; width: 100%; }
</style>
<h1>Worst-case features</h1>
<p>Each picture was optimised from START, under a smoothness prior, to have the image's feature: as
it is, or after a step against its label. FGSM-F's step is as long as WFRM's. MSE and PSNR compare a
picture with the image. The mismatch is how far the picture's own feature remains from the one that
was sought, as a share of that one's length.</p>
"""


def table(images: Sequence[Inverted]) -> Table:
    lines = [["Image", "Label", "Feature", "Step", "P(label)", "MSE", "PSNR (dB)", "Mismatch"]]
    for name, label, _, reconstructions in images:
        lines += [[name, label, own.kind, *_figures(own)] for own in reconstructions]
    return Table("", lines, 3)


def page(images: Sequence[Inverted], thumbnail: int) -> str:
    sections = []
    for name, label, pixels, reconstructions in images:
        cards = [_card(pixels, "original", label, name)]
        for own in reconstructions:
            step, probability, mse, psnr, mismatch = _figures(own)
            lines = f"MSE {mse}, PSNR {psnr} dB", f"step {step}, P(label) {probability}"
            cards.append(_card(own.pixels, own.kind, *lines, f"mismatch {mismatch}"))
        sections.append(f"<section>{''.join(cards)}</section>\n")
    start = f"a {thumbnail}×{thumbnail} thumbnail of the image" if thumbnail else "grey"
    return f"{_HEAD.replace('START', start)}{''.join(sections)}</html>\n"


def _figures(own: Reconstruction) -> list[str]:
    values = own.step, own.probability, own.mse, own.psnr, own.mismatch
    return list(map(format, values, (".2f", ".3f", ".4f", ".2f", ".3f")))


def _card(pixels: Pixels, title: str, *lines: str) -> str:
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    source = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    caption = "<br>".join([f"<b>{title}</b>", *map(escape, lines)])
    return f'<figure><img alt="{title}" src="{source}"><figcaption>{caption}</figcaption></figure>'
