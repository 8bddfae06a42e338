"""Fitting a method other than `instant` to a support set, and cross-validating it by groups."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from fsl_wfrm.backbones import Encoder, make_encoder
from fsl_wfrm.backbones.compiled import wants_compiling
from fsl_wfrm.fewshot.finetune import Fitted, fine_tune, fit_frozen
from fsl_wfrm.fewshot.fitting.flags import FitSettings
from fsl_wfrm.fewshot.fitting.support import SupportSet
from fsl_wfrm.fewshot.frozen import FrozenPass
from fsl_wfrm.fewshot.methods.instant import distinct_rows
from fsl_wfrm.fewshot.methods.method import Method
from fsl_wfrm.images.probes import probes
from fsl_wfrm.model.calibration import Calibration, HeldOut, Outline
from fsl_wfrm.runtime.devices import PRECISIONS, choose_precision, explaining_overflow
from fsl_wfrm.runtime.progress import Meter, OnProgress

FOLDS = 5

Fold = tuple[Tensor, Tensor]
"""A mask of the images to learn from, and the rows to score."""


@dataclass(frozen=True)
class Candidate:
    """A fitted method, with what held-out images say of it."""

    name: str
    method: Method
    fitted: Fitted
    held_out: HeldOut | None
    calibration: Calibration | None = None
    rejection_is_weak: bool = False

    def calibrated(self, outline: Outline) -> "Candidate":
        assert self.held_out is not None
        calibration = Calibration.fit(self.held_out, outline)
        is_weak = calibration.is_weak(outline, self.fitted.readout.to("cpu").logits(outline.probes))
        return replace(self, calibration=calibration, rejection_is_weak=is_weak)


def deal_folds(support: SupportSet) -> list[Fold]:
    """Each holds out whole groups. There are none if no class has a group to spare."""
    labels, groups = support.labels, support.groups
    objects, images = distinct_rows(labels, groups), distinct_rows(labels, support.identities)
    spare = objects[labels[objects].bincount()[labels[objects]] > 1]
    # Rows are sorted by class and in no meaningful order within it, so deal them like cards.
    dealt = list(dict.fromkeys(groups[spare].tolist()))
    folds = []
    for first in range(min(FOLDS, len(dealt))):
        seen = ~torch.isin(groups, torch.tensor(dealt[first::FOLDS]))
        rows = images[~seen[images] & torch.isin(labels[images], labels[seen])]
        if len(rows):
            folds.append((seen, rows))
    return folds


@dataclass
class Tuning:
    support: SupportSet
    frozen: FrozenPass
    features: Tensor
    probes: Tensor
    """Like the support set's `features`, they are rows of the frozen pass."""
    settings: FitSettings
    progress: OnProgress
    names: Tensor | None = None
    """The embedding of each class's name, for a method that reads them."""

    def fit(
        self, name: str, method: Method, held_out: HeldOut | None, *, calibrate: bool
    ) -> Candidate:
        """On the whole support set. To `calibrate`, it needs the method's `held_out`."""
        labels, everything = self.support.labels, slice(None)
        meter = Meter("fine-tuning", len(labels) * method.schedule.steps, self.progress)
        fitted = self._tune(method, everything, labels, meter)
        fitted.logits(self._encode(method, fitted, slice(1)))  # Raises if it is not finite.
        candidate = Candidate(name, method, fitted, held_out)
        if not calibrate or held_out is None:
            return candidate
        rows = distinct_rows(labels, self.support.identities)
        return candidate.calibrated(self._outline(method, fitted, rows, labels[rows]))

    def cross_validate(
        self, method: Method, is_hopeless: Callable[[HeldOut], bool] = lambda _: False
    ) -> HeldOut | None:
        """What the folds' models say, up to the first fold after which that `is_hopeless`."""
        parts, held_out = [], None
        for part in self._folds(method):
            parts.append(part)
            held_out = HeldOut(*map(torch.cat, zip(*parts, strict=True)))
            if is_hopeless(held_out):
                break
        return held_out

    def _folds(self, method: Method) -> Iterator[HeldOut]:
        support, folds = self.support, deal_folds(self.support)
        passes = sum(int(seen.sum()) for seen, _ in folds) * method.schedule.steps
        meter = Meter("validating", passes, self.progress)
        for seen, rows in folds:
            # A class whose only object is held out, under another label, drops out of this fold.
            present, labels = support.labels[seen].unique(return_inverse=True)
            fitted = self._tune(method, seen, labels, meter)
            features = self._encode(method, fitted, rows)
            logits = torch.full((len(rows), len(support.classes)), -math.inf)
            logits[:, present] = fitted.logits(features).cpu()
            nearness, contrast = self._outline(method, fitted, seen, labels).of(features.cpu())
            yield HeldOut(logits, nearness, contrast, support.labels[rows], support.groups[rows])

    def _outline(self, method: Method, fitted: Fitted, rows: Tensor, labels: Tensor) -> Outline:
        encoder = self.frozen.encoder
        if method.adapter is None:
            made_up = self.frozen.read_by(fitted, self.probes)
        else:
            pixels = torch.from_numpy(probes(encoder.image_size))
            made_up = fitted.features(encoder, pixels, self.frozen.max_memory)
        widths = [encoder.width * fitted.adaptation.class_tokens]
        return Outline(self._encode(method, fitted, rows).cpu(), made_up.cpu(), widths, labels)

    def _encode(self, method: Method, fitted: Fitted, rows: Tensor | slice) -> Tensor:
        if method.adapter is None:
            return self.frozen.read_by(fitted, self.features)[rows]
        pixels = self.support.pixels[rows]
        return fitted.features(self.frozen.encoder, pixels, self.frozen.max_memory)

    def _tune(self, method: Method, rows: Tensor | slice, labels: Tensor, meter: Meter) -> Fitted:
        def advance() -> None:
            meter.advance(len(labels))

        seed = int(self.settings.seed)
        if self.names is not None and method.reads_names:
            names = self.names[self.support.labels[rows].unique()]
            return self.frozen.fit(method, self.features[rows], labels, seed, names)
        if method.adapter is None:
            features = self.frozen.embeddings(self.features)[rows]
            return fit_frozen(method, features, labels, seed, advance)
        if wants_compiling(self.settings.compile, self._fast.device, method.schedule.steps):
            self._fast.compile()
        with explaining_overflow(self._fast.dtype):
            return fine_tune(
                self._fast,
                method,
                self.support.pixels[rows],
                labels,
                seed=seed,
                max_memory=self.frozen.max_memory,
                final=self.frozen.encoder,
                groups=self.support.groups[rows],
                identities=self.support.identities[rows],
                on_step=advance,
            )

    @cached_property
    def _fast(self) -> Encoder:
        exact = self.frozen.encoder
        dtype = PRECISIONS[choose_precision(self.settings.precision, exact.device)]
        if dtype == exact.dtype:
            return exact
        return make_encoder(exact.backbone, exact.image_size, exact.device, dtype)
