"""Self-contained pages of thumbnails."""

import base64
import heapq
import io
from collections.abc import Sequence
from html import escape
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fsl_wfrm.images.labelled import Label
from fsl_wfrm.images.pixels import Pixels
from fsl_wfrm.inspection.explain import heat_map
from fsl_wfrm.model.model import Predictor
from fsl_wfrm.model.predict import Prediction
from fsl_wfrm.runtime.atomic import replacing
from fsl_wfrm.runtime.progress import Meter, OnProgress, ignore_progress

_THUMBNAIL = 160
_GLOW = (255, 70, 0)
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; font: 14px/1.4 system-ui, sans-serif; }
body { margin: 1.5rem; }
h1 { font-size: 1.4rem; margin: 0; overflow-wrap: anywhere; }
h2 { font-size: 1.1rem; margin: 1.2rem 0 .5rem; }
p { margin: .5rem 0; }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(160px, 1fr)); gap: 1rem; }
main.pairs { grid-template-columns: repeat(auto-fill, minmax(280px, 1fr)); }
figure { margin: 0; border: 1px solid #8885; border-radius: 6px; overflow: hidden;
         display: flex; flex-wrap: wrap; align-content: start; }
figure img { flex: 1; width: 0; aspect-ratio: 1; }
figcaption { padding: .5rem; overflow-wrap: anywhere; flex-basis: 100%; }
.guess { display: flex; justify-content: space-between; gap: .5rem; padding: 0 .25rem;
         background: linear-gradient(to right, #3b82f644 var(--p), transparent 0); }
.guess:first-child { font-weight: 600; }
.guess data { white-space: nowrap; }
.note { background: #f59e0b44; padding: 0 .25rem; margin-bottom: .3rem; overflow-wrap: anywhere; }
small { display: block; margin-top: .4rem; opacity: .75; }
.panels { display: flex; flex-wrap: wrap; gap: 0 3rem; }
section { overflow-x: auto; }
section p { opacity: .75; max-width: 24rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .6rem; text-align: right; white-space: nowrap; }
tr > :first-child { text-align: left; }
.matrix td { border: 1px solid #8885; text-align: center; }
.matrix thead th { vertical-align: bottom; }
.matrix span { writing-mode: vertical-rl; rotate: 180deg; }
.right { background: rgb(59 130 246 / var(--p)); }
.wrong { background: rgb(239 68 68 / var(--p)); }
.chart { width: 24rem; max-width: 100%; }
</style>"""


class Gallery:
    """Keeps the `limit` predictions of the lowest rank among those that it is shown."""

    def __init__(self, limit: int = 1000) -> None:
        self.limit, self.seen = limit, 0
        self._heap: list[tuple[float, int, Prediction]] = []  # The next to go is on top.

    @property
    def is_cut(self) -> bool:
        return self.seen > self.limit

    def add(self, prediction: Prediction, rank: float) -> None:
        self.seen += 1
        push = heapq.heappushpop if self.is_cut else heapq.heappush
        push(self._heap, (-rank, -self.seen, prediction))

    def predictions(self) -> list[Prediction]:
        return [prediction for *_, prediction in sorted(self._heap, reverse=True)]


def write_predictions(
    path: Path,
    gallery: Gallery,
    classes: Sequence[Label],
    top_k: int,
    reject: float | None = None,
    explainer: Predictor | None = None,
    progress: OnProgress = ignore_progress,
) -> None:
    """The page of `predict`, with heat maps if there is an `explainer`."""
    predictions, cards = gallery.predictions(), []
    meter = Meter("explaining", len(predictions), progress)
    for row in predictions:
        note, heat = "None of these" if row.choice(reject) is None else "", None
        if explainer is not None:
            heat = _glowing(row.pixels, heat_map(explainer, torch.tensor(row.pixels)))
            meter.advance(1)
        cards.append(card(row, classes, max(2, top_k), note, heat))
    shown = f"{gallery.seen:,} images, least confident first"
    if gallery.is_cut:
        shown = f"The {len(cards):,} least confident of {gallery.seen:,} images"
    shown += ". Each is squashed to a square, as the model saw it."
    if explainer is not None:
        shown += " Beside it, the parts that its likeliest label rests on are orange."
    opening = '<main class="pairs">' if explainer else "<main>"
    write_page(path, "Predictions", f"<p>{shown}</p>", opening, *cards, "</main>")


def write_page(path: Path, title: str, *parts: str) -> None:
    heading = f"<title>{escape(title)}</title>\n<h1>{escape(title)}</h1>"
    with replacing(path) as temporary:
        page = "\n".join([_HEAD, heading, *parts, "</html>\n"])
        temporary.write_text(page, encoding="utf-8", errors="backslashreplace")


def card(
    prediction: Prediction,
    classes: Sequence[Label],
    guesses: int,
    note: str = "",
    heat: Pixels | None = None,
) -> str:
    pictures = _thumbnail(prediction.pixels, "")
    pictures += "" if heat is None else _thumbnail(heat, "Heat map")
    lines = [f'<div class="note">{escape(note)}</div>'] if note else []
    lines += (
        f'<div class="guess" style="--p:{value:.0%}"><span>{escape(str(classes[index]))}'
        f'</span><data value="{value:.6f}">{value:.0%}</data></div>'
        for index, value in prediction.best(guesses)
    )
    caption = f"{''.join(lines)}<small>{escape(prediction.name)}</small>"
    return f"<figure>{pictures}<figcaption>{caption}</figcaption></figure>"


def data_url(kind: str, image: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def _thumbnail(pixels: Pixels, text: str) -> str:
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(buffer, "JPEG", quality=80)
    return f'<img alt="{text}" src="{data_url("jpeg", buffer.getvalue())}">'


def _glowing(pixels: Pixels, heat: torch.Tensor) -> Pixels:
    """The image in grey, tinted in proportion to the evidence."""
    shares = (190 * heat.clamp(min=0) / heat.max().clamp(min=1e-6)).byte().numpy()
    grey = Image.fromarray(pixels).convert("L").convert("RGB")
    mask = Image.fromarray(shares).resize(grey.size, Image.Resampling.BICUBIC)
    return np.asarray(Image.composite(Image.new("RGB", grey.size, _GLOW), grey, mask))
