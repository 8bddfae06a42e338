"""From a user's support set to a model, by the loop that `evaluate` uses."""

import os
import re
import time
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from fsl_wfrm.backbones import Backbone, Encoder, load_backbone, make_encoder
from fsl_wfrm.backbones.adaptation import UNADAPTED
from fsl_wfrm.backbones.backbone import MAX_IMAGE_SIZE
from fsl_wfrm.backbones.compiled import COMPILE_CHOICES, wants_compiling
from fsl_wfrm.errors import InputError, require_choice, require_integer
from fsl_wfrm.fewshot.finetune import Fitted, fine_tune
from fsl_wfrm.fewshot.fitting import auto
from fsl_wfrm.fewshot.fitting.folds import cross_validate, deal_folds
from fsl_wfrm.fewshot.fitting.review import Estimate, review
from fsl_wfrm.fewshot.fitting.support import SupportSet
from fsl_wfrm.fewshot.fitting.updating import keep
from fsl_wfrm.fewshot.frozen import FrozenPass
from fsl_wfrm.fewshot.methods.choosing import choose_method
from fsl_wfrm.fewshot.methods.instant import Instant, Solution, require_room_to_solve
from fsl_wfrm.fewshot.methods.method import METHODS, Method, require_runnable
from fsl_wfrm.images.likeness import image_digest
from fsl_wfrm.model.calibration import Calibration, HeldOut, class_directions, left_out_nearness
from fsl_wfrm.model.model import Model
from fsl_wfrm.results.names import SETTINGS
from fsl_wfrm.runtime.arguments import as_json
from fsl_wfrm.runtime.devices import PRECISIONS, choose_device, choose_precision, own_modes
from fsl_wfrm.runtime.memory import parse_size, spare_bytes
from fsl_wfrm.runtime.progress import Meter, OnProgress, ignore_progress
from fsl_wfrm.version import __version__

CUSTOM = "custom"


@dataclass(frozen=True)
class FitSettings:
    """The flags of `fit`, checked before any image is read."""

    method: str | Method
    backbone: str | os.PathLike[str] | Backbone
    image_size: int
    steps: int | None
    lr: float | None
    rho: float | None
    alpha: float | None
    seed: int
    device: str
    precision: str
    compile: str
    max_memory: str | int | None
    calibrate: bool = False
    keep_images: bool = False

    def __post_init__(self) -> None:
        if self.method == CUSTOM:
            raise InputError("A model file does not keep your own Method. Give that as `method`.")
        if not isinstance(self.method, Method):
            require_choice("method", re.split("[+@]", str(self.method))[0], ["auto", *METHODS])
        self.configured("wfrm" if self.method == "auto" else self.method)
        require_integer("--image-size", self.image_size, 1, MAX_IMAGE_SIZE)
        require_integer("--seed", self.seed, 0, 2**63 - 1)
        require_choice("precision", self.precision, ["auto", *PRECISIONS])
        require_choice("--compile", self.compile, COMPILE_CHOICES)
        choose_device(self.device)
        parse_size(self.max_memory)

    def configured(self, name: str | Method) -> Method:
        return choose_method(name, steps=self.steps, lr=self.lr, rho=self.rho, alpha=self.alpha)


class Fitter:
    """Reviews a support set with the frozen backbone, then validates or fits a method on it.

    Only fine-tuning runs in the chosen precision. Readouts and predictions are made in float32,
    so that a model behaves alike on every machine and in ONNX.
    """

    def __init__(
        self, support: SupportSet, settings: FitSettings, progress: OnProgress = ignore_progress
    ) -> None:
        self.support, self.settings, self.progress = support, settings, progress
        self._limit = parse_size(settings.max_memory)
        device = choose_device(settings.device)
        self._precision = choose_precision(settings.precision, device)
        self._folds = deal_folds(support.labels, support.identities)
        if settings.calibrate and not self._folds:
            raise InputError(
                "Calibrating holds images out, so it needs a class with two different images, and "
                "is best with five of each. Add images, or leave out --calibrate."
            )
        with own_modes(device):
            source, size = settings.backbone, settings.image_size
            self._backbone = source if isinstance(source, Backbone) else load_backbone(source, size)
            self._exact = make_encoder(self._backbone, settings.image_size, device)
            chosen = "instant" if settings.method == "auto" else settings.method
            first = settings.configured(chosen)
            require_runnable(CUSTOM if isinstance(chosen, Method) else chosen, first, self._exact)
            self._pass = FrozenPass(self._exact, with_taps=True, max_memory=self._limit)
            start = time.perf_counter()
            self._frozen = self._encode()
            self.encoding_seconds = time.perf_counter() - start

            head = first.head if isinstance(first.head, Instant) else Instant()
            taps = self._pass.read_by(METHODS["instant"], self._frozen)
            solution = Solution(head, taps, self._pass.widths, support.labels, support.identities)
            self._instant = Fitted(UNADAPTED, solution.readout().to(device), taps=self._pass.taps)
            self.held_out = solution.leave_one_out()
            """Rows of the support set, and `instant`'s logits for each when it is held out."""
            self.review = review(support, *self.held_out, solution.closeness)
        self.reason: str | None = None
        """Why `auto` chose the method, if it did."""
        if settings.method == "auto":
            chosen, self.reason = auto.choose(
                self.review.frozen, len(support.labels), self._exact, settings.rho
            )
        self.method_name = CUSTOM if isinstance(chosen, Method) else chosen
        self.method = settings.configured(chosen)

    @property
    def is_reviewed(self) -> bool:
        """Whether the review describes the method that is fitted."""
        return isinstance(self.method.head, Instant)

    def validate(self) -> Estimate | None:
        """Cross-validate the method. Returns None if no class has an image to spare."""
        if self.is_reviewed or not self._folds:
            return self.review.frozen
        logits, _, labels = self._cross_validated
        return Estimate(int((logits.argmax(dim=1) == labels).sum()), len(labels))

    def fit(self) -> Model:
        support, labels = self.support, self.support.labels
        with own_modes(self._exact.device):
            passes = len(labels) * self.method.schedule.steps
            meter = Meter("fine-tuning", passes, self.progress)
            fitted = self._instant if self.is_reviewed else self._tune(slice(None), labels, meter)
            # Raises if the last step made anything non-finite.
            fitted.logits(fitted.features(self._exact, support.pixels[:1], self._limit))
            calibration = self._calibration(fitted)
        training = {
            "method": self.method_name,
            "parts": self.method.describe(),
            "settings": {key: getattr(self.settings, key) for key in (*SETTINGS, "seed")},
            "precision": self._precision,
            "images_per_class": support.counts(),
            "digests": [image_digest(pixels) for pixels in support.pixels.numpy()],
            "version": __version__,
        }
        settings = self.settings
        flags: dict[str, object] = {
            "precision": settings.precision,
            "calibrate": bool(settings.calibrate),
        }
        flags["method"] = settings.method if isinstance(settings.method, str) else CUSTOM
        return Model(
            backbone=self._backbone,
            image_size=int(self.settings.image_size),
            adaptation=fitted.adaptation.map(Tensor.cpu),
            readout=fitted.readout.to("cpu"),
            classes=support.classes,
            training=as_json(training),
            taps=fitted.taps,
            decoding=support.decoding,
            calibration=calibration,
            kept=keep(support, flags) if settings.keep_images else None,
        )

    def _calibration(self, fitted: Fitted) -> Calibration | None:
        labels = self.support.labels
        if not (self._folds and (self.is_reviewed or self.settings.calibrate)):
            return None
        if self.is_reviewed:
            (rows, logits), embeddings = self.held_out, self._frozen[:, : self._exact.width]
            nearness = left_out_nearness(embeddings, labels, self.support.identities)
            held_out = HeldOut(logits, nearness[rows], labels[rows])
        else:
            held_out, (_, embeddings) = self._cross_validated, self._outputs(fitted)
        means = class_directions(embeddings, labels, len(self.support.classes))
        return Calibration.fit(held_out, means)

    @cached_property
    def _cross_validated(self) -> HeldOut:
        passes = sum(int(seen.sum()) for seen, _ in self._folds) * self.method.schedule.steps
        meter = Meter("validating", passes, self.progress)
        with own_modes(self._exact.device):
            return cross_validate(
                self._folds,
                self.support.labels,
                lambda seen, labels: self._outputs(self._tune(seen, labels, meter)),
            )

    def _outputs(self, fitted: Fitted) -> tuple[Tensor, Tensor]:
        """The logits and embeddings of the whole support set, on the CPU."""
        if self.method.adapter is None:
            features = self._pass.read_by(self.method, self._frozen).to(self._exact.device)
        else:
            features = fitted.features(self._exact, self.support.pixels, self._limit)
        width = self._exact.width * fitted.adaptation.class_tokens
        return fitted.logits(features).cpu(), features[:, :width].cpu()

    @cached_property
    def _fast(self) -> Encoder:
        exact, dtype = self._exact, PRECISIONS[self._precision]
        if dtype == exact.dtype:
            return exact
        return make_encoder(self._backbone, exact.image_size, exact.device, dtype)

    def _encode(self) -> Tensor:
        """The support set's frozen features, in one tensor that is never copied."""
        pixels, columns, cpu = self.support.pixels, self._pass.columns, torch.device("cpu")
        meter, features = Meter("encoding", len(pixels), self.progress), None
        for batch in pixels.split(64):
            part = self._pass.encode(batch)
            if features is None:
                spare = spare_bytes(cpu, self._limit if self._exact.device == cpu else None)
                require_room_to_solve(len(pixels), len(self.support.classes), columns, spare)
                features = part.new_empty(len(pixels), columns)
            features[meter.done : meter.done + len(batch)] = part
            meter.advance(len(batch))
        assert features is not None
        return features

    def _tune(self, rows: Tensor | slice, labels: Tensor, meter: Meter) -> Fitted:
        seed, advance = int(self.settings.seed), lambda: meter.advance(len(labels))
        if self.method.adapter is None:
            features, identities = self._frozen[rows], self.support.identities[rows]
            fitted = self._pass.fit(self.method, features, labels, seed, advance, identities)
            return replace(fitted, readout=fitted.readout.to(self._exact.device))
        if wants_compiling(self.settings.compile, self._fast.device, self.method.schedule.steps):
            self._fast.compile()
        return fine_tune(
            self._fast,
            self.method,
            self.support.pixels[rows],
            labels,
            seed=seed,
            max_memory=self._limit,
            final=self._exact,
            on_step=advance,
        )
