"""What the pages of `predict`, `suggest`, `score` and `invert` show. It needs no torch."""

import heapq
import io
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fsl_wfrm.images.labelled import Label
from fsl_wfrm.images.pixels import Pixels
from fsl_wfrm.report.page import page, write_page
from fsl_wfrm.runtime.progress import Meter, OnProgress, ignore_progress

if TYPE_CHECKING:
    from fsl_wfrm.inspection.inversion import Inverted
    from fsl_wfrm.model.predict import Prediction
    from fsl_wfrm.model.scorecard import Scorecard

_THUMBNAIL = 160
_GLOW = (255, 70, 0)


class Gallery:
    """Keeps the `limit` predictions of the lowest rank among those that it is shown."""

    def __init__(self, limit: int = 1000) -> None:
        self.limit, self.seen = limit, 0
        self._heap: list[tuple[float, int, Prediction]] = []  # The next to go is on top.

    @property
    def is_cut(self) -> bool:
        return self.seen > self.limit

    def add(self, prediction: "Prediction", rank: float) -> None:
        self.seen += 1
        push = heapq.heappushpop if self.is_cut else heapq.heappush
        push(self._heap, (-rank, -self.seen, prediction))

    def predictions(self) -> list["Prediction"]:
        return [prediction for *_, prediction in sorted(self._heap, reverse=True)]


def write_predictions(
    path: Path,
    gallery: Gallery,
    classes: Sequence[Label],
    top_k: int,
    reject: float | None = None,
    explainer: Callable[[Pixels], NDArray[np.float32]] | None = None,
    progress: OnProgress = ignore_progress,
) -> None:
    """The page of `predict`. An `explainer` gives an image's [grid, grid] heat map."""
    predictions, cards = gallery.predictions(), []
    meter = Meter("explaining", len(predictions), progress)
    for row in predictions:
        note = "None of these" if row.choice(reject) is None else ""
        cards.append(_card(row, classes, max(2, top_k), note))
        if explainer is not None:
            cards[-1]["heat"] = _thumbnail(_glowing(row.pixels, explainer(row.pixels)))
            meter.advance(1)
    sentence = f"{gallery.seen:,} images, least confident first."
    if gallery.is_cut:
        sentence = f"The {len(cards):,} least confident of {gallery.seen:,} images."
    write_page(path, page("gallery.html", "Predictions", sentence=sentence, cards=cards))


def write_gallery(
    path: Path, title: str, sentence: str, rows: Iterable["Prediction"], classes: Sequence[Label]
) -> None:
    """Images in the order given. With no `classes`, only their names and pixels are read."""
    cards = [_card(row, classes, 2) for row in rows]
    write_page(path, page("gallery.html", title, sentence=sentence, cards=cards))


def write_scores(
    path: Path, title: str, scores: "Scorecard", mistakes: Gallery, truths: Sequence[int]
) -> None:
    """`truths` are by each prediction's position."""
    from fsl_wfrm.report.charts import reliability  # matplotlib is slow to import.

    classes, worst = scores.model.classes, mistakes.predictions()
    cards = [_card(r, classes, 2, f"True class: {classes[truths[r.position]]}") for r in worst]
    data = {"scores": scores, "classes": classes, "mistakes": mistakes, "cards": cards}
    write_page(path, page("score.html", title, reliability=reliability(scores.bins()), **data))


def write_inversions(path: Path, images: Sequence["Inverted"], thumbnail: int) -> None:
    def png(pixels: Pixels) -> bytes:
        return _encoded(Image.fromarray(pixels), "PNG")

    title = "Worst-case features"
    write_page(path, page("inversion.html", title, images=images, thumbnail=thumbnail, png=png))


def _card(
    row: "Prediction", classes: Sequence[Label], count: int, note: str = ""
) -> dict[str, object]:
    guesses = [(classes[index], value) for index, value in row.best(count)] if classes else []
    image = _thumbnail(row.pixels)
    return {"name": row.name, "image": image, "heat": None, "guesses": guesses, "note": note}


def _thumbnail(pixels: Pixels) -> bytes:
    image = Image.fromarray(pixels)
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    return _encoded(image, "JPEG")


def _encoded(image: Image.Image, kind: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=80)
    return buffer.getvalue()


def _glowing(pixels: Pixels, heat: NDArray[np.float32]) -> Pixels:
    """The image in grey, tinted in proportion to the evidence."""
    shares = (190 * heat.clip(min=0) / max(heat.max(), 1e-6)).astype(np.uint8)
    grey = Image.fromarray(pixels).convert("L").convert("RGB")
    mask = Image.fromarray(shares).resize(grey.size, Image.Resampling.BICUBIC)
    return np.asarray(Image.composite(Image.new("RGB", grey.size, _GLOW), grey, mask))
