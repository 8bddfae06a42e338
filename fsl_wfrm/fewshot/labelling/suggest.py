"""Which of some images are most worth labelling, with a model or before there is one."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsl_wfrm.backbones import load_backbone
from fsl_wfrm.backbones.adaptation import UNADAPTED
from fsl_wfrm.backbones.taps import tap_widths
from fsl_wfrm.errors import require_integer
from fsl_wfrm.fewshot.labelling.choosing import choose, is_time_for_doubt
from fsl_wfrm.fewshot.labelling.sketch import sketch, sketch_widths
from fsl_wfrm.fewshot.methods.instant import instant_taps
from fsl_wfrm.images.decoding import UnreadableImage
from fsl_wfrm.images.labelled import report_unreadable
from fsl_wfrm.images.likeness import image_digest
from fsl_wfrm.images.options import Decoding
from fsl_wfrm.images.pixels import with_one_scale
from fsl_wfrm.model.model import Model, Predictor
from fsl_wfrm.model.predict import Prediction, predict
from fsl_wfrm.runtime.arguments import StrPath
from fsl_wfrm.runtime.progress import OnProgress, Progress, ignore_progress

_NO_PIXELS = np.empty(0, np.uint8)


def blank_model(
    images: Iterable[Any], backbone: StrPath, image_size: int | None, decoding: Decoding
) -> Model:
    """One that has learned nothing, and reads these images as `fit` would."""
    loaded = load_backbone(backbone, image_size)
    return Model(
        backbone=loaded,
        image_size=image_size or loaded.default_size,
        adaptation=UNADAPTED,
        readout=None,
        classes=(),
        training={},
        decoding=with_one_scale(decoding, images),
    )


class Suggester(Predictor):
    """A model that also sketches each image, in the same pass."""

    def __init__(
        self, model: Model, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__(model, device, dtype)
        self._model = model
        if not model.training and model.readout is None:
            self.taps = instant_taps(self.encoder.depth)
        # A fine-tuned model without taps is judged by its own feature.
        self._widths = tap_widths(self.encoder, self.taps) or [self.width]

    def read(self, joined: Tensor) -> dict[str, Tensor]:
        outputs = super().read(joined)
        del outputs["features"]
        return outputs | {"sketch": sketch(joined[:, -sum(self._widths) :].cpu(), self._widths)}

    def choose(
        self,
        images: Sequence[Any],
        count: int,
        on_unreadable: Callable[[UnreadableImage], None],
        progress: OnProgress = ignore_progress,
    ) -> list[Prediction]:
        """The most useful first, without copies or support images.

        They come without their pixels, which a large pool has no room for.
        """
        distinct: dict[str, Prediction] = {}
        for row in predict(self, images, on_unreadable):
            distinct.setdefault(image_digest(row.pixels), replace(row, pixels=_NO_PIXELS))
            done = row.position + 1
            progress(Progress("encoding", done, len(images), f"{done}/{len(images)} images"))
        support = self._model.support_digests()
        is_new = torch.tensor([digest not in support for digest in distinct], dtype=torch.bool)
        if not is_new.any():
            return []
        rows = list(distinct.values())
        if kept := self._model.kept:
            rows += predict(self, kept.pixels.numpy(), on_unreadable)
            is_new = torch.cat([is_new, torch.zeros(len(kept.pixels), dtype=torch.bool)])
        sketches = torch.from_numpy(np.stack([row.outputs.pop("sketch") for row in rows]))
        widths, logits = sketch_widths(self._widths), None

        if self._model.classes:
            logits = torch.from_numpy(np.stack([row.outputs["logits"] for row in rows]))
            # The file may not hold its support images. The surest of each class stand in for them.
            missing = set(logits.argmax(dim=1).tolist()) - set(logits[~is_new].argmax(1).tolist())
            stand_ins = logits.argmax(dim=0)[sorted(missing)]
            sketches = torch.cat([sketches, sketches[stand_ins]])
            logits = torch.cat([logits, logits[stand_ins]])
            is_new = torch.cat([is_new, torch.zeros(len(stand_ins), dtype=torch.bool)])
            if support and not is_time_for_doubt(len(support), len(self._model.classes)):
                logits = None
        labelled = (~is_new).nonzero()[:, 0]
        return [rows[i] for i in choose(sketches, widths, count, labelled=labelled, logits=logits)]


def suggest(
    model: Model, images: Sequence[Any], count: int, device: torch.device | str = "cpu"
) -> list[int]:
    """Positions in `images`, the most useful first. Before fitting, give a `blank_model`."""
    require_integer("count", count, 1)
    errors: list[UnreadableImage] = []
    chosen = Suggester(model, device).choose(images, count, errors.append)
    report_unreadable(errors, skip=False)
    return [row.position for row in chosen]
