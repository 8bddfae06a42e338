"""From a user's images to a model: read them, fit `instant`, and go further only if asked."""

import logging
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from fsl_wfrm.backbones import Backbone, load_backbone, make_encoder
from fsl_wfrm.backbones.adaptation import UNADAPTED
from fsl_wfrm.backbones.compiled import COMPILE_CHOICES
from fsl_wfrm.errors import InputError, require_between, require_choice, require_integer
from fsl_wfrm.fewshot.finetune import Fitted
from fsl_wfrm.fewshot.fitting import auto
from fsl_wfrm.fewshot.fitting.flags import FitSettings
from fsl_wfrm.fewshot.fitting.review import Suspect, find_suspects, label_warnings
from fsl_wfrm.fewshot.fitting.support import SupportSet
from fsl_wfrm.fewshot.fitting.tuning import Candidate, Tuning
from fsl_wfrm.fewshot.fitting.updating import (
    keep,
    require_same_pixels,
    require_text_tower,
    require_updatable,
    with_kept_images,
)
from fsl_wfrm.fewshot.frozen import FrozenPass
from fsl_wfrm.fewshot.methods.choosing import choose_method
from fsl_wfrm.fewshot.methods.instant import (
    POOLED_TAPS,
    Instant,
    Solution,
    require_room_to_solve,
)
from fsl_wfrm.fewshot.methods.method import METHODS, Method, require_runnable
from fsl_wfrm.fewshot.methods.names import InstantWithNames
from fsl_wfrm.fewshot.methods.wording import Wording
from fsl_wfrm.images.labelled import Label, Labelled, is_list, read_labelled
from fsl_wfrm.images.likeness import short_hashes, thumbnail
from fsl_wfrm.images.options import Decoding
from fsl_wfrm.images.pixels import with_one_scale
from fsl_wfrm.images.probes import probes
from fsl_wfrm.model.calibration import HeldOut, Outline
from fsl_wfrm.model.model import Model
from fsl_wfrm.results.names import SETTINGS
from fsl_wfrm.runtime.arguments import as_json
from fsl_wfrm.runtime.devices import choose_device, choose_precision, own_modes
from fsl_wfrm.runtime.memory import parse_size, spare_bytes
from fsl_wfrm.runtime.progress import Meter, OnProgress, ignore_progress
from fsl_wfrm.settings import GROUPINGS
from fsl_wfrm.version import __version__

logger = logging.getLogger(__name__)

CUSTOM = "custom"
_NAMED = "instant+names"
_KEPT_FLAGS = ("precision", "validate", "calibrate", "time_limit", "groups")


@dataclass(frozen=True)
class Start:
    """A support set, and what the frozen backbone makes of it."""

    support: SupportSet
    features: Tensor
    """[B, columns] of the `FrozenPass`."""
    probes: Tensor
    instant: Candidate
    """With the class names, if they were asked for or `auto` found that they help."""
    suspects: list[Suspect]
    """Worst first."""
    on_names: str | None
    """What `auto` found of the names."""

    def warnings(self) -> list[str]:
        return label_warnings(self.support, self.suspects)


class Fitter:
    """The flags of `fit`, checked, with their backbone loaded. It has read no image yet.

    Only fine-tuning runs in the chosen precision. Readouts and predictions are made in float32,
    so that a model behaves alike on every machine and in ONNX.
    """

    def __init__(self, settings: FitSettings, backbone: Backbone | None = None) -> None:
        """`backbone` takes the place of the settings' own, if it is already loaded."""
        self.settings = settings
        self.progress: OnProgress = ignore_progress
        name = "instant" if settings.method == "auto" else settings.method
        self.name = CUSTOM if isinstance(name, Method) else name
        self.method = _checked_method(settings, name)
        self.decoding = Decoding.of(settings.pixel_range, settings.bands)
        self._wording = Wording(settings.prompt, settings.names)
        self._names: dict[tuple[Label, ...], Tensor | None] = {}
        device, limit = choose_device(settings.device), parse_size(settings.max_memory)
        self._precision = choose_precision(settings.precision, device)
        self._host_limit = limit if device.type != "cuda" else None
        with own_modes(device):
            self.backbone = backbone or load_backbone(settings.backbone, settings.image_size)
            self.image_size = int(settings.image_size or self.backbone.default_size)
            encoder = make_encoder(self.backbone, self.image_size, device)
            require_runnable(self.name, self.method, encoder)
            lacking = METHODS[_NAMED].lacks(encoder)
            if lacking and settings.method == "auto" and self._wording.stated():
                raise InputError(f"--prompt and --names need a --backbone with {lacking}.")
            self.frozen = FrozenPass(encoder, with_taps=True, max_memory=limit)
        self._earlier: Model | None = None
        self._calibrate = bool(settings.calibrate)
        self._probes: Tensor | None = None
        self._seconds_an_image = 0.0

    @classmethod
    def updating(cls, model: Model, settings: FitSettings, *, recalibrate: bool = False) -> Self:
        """One that adds the images that it reads to those that `model` has kept."""
        require_updatable(model, recalibrate=recalibrate)
        decoding = Decoding.of(settings.pixel_range, settings.bands)
        require_same_pixels(model, settings.image_size, decoding)
        if settings.method == "auto" or _checked_method(settings, settings.method).reads_names:
            require_text_tower(model)
        fitter = cls(replace(settings, image_size=model.image_size), model.backbone)
        fitter._earlier, fitter.decoding = model, model.decoding
        fitter._calibrate |= model.is_calibrated
        return fitter

    @property
    def known_classes(self) -> Sequence[Label]:
        return self._earlier.classes if self._earlier else ()

    def find(self, path: Path, columns: str | Sequence[str | int] | None = None) -> Labelled:
        """The files, labels and groups of class folders, a zip or a list."""
        # An update inherits the flag, whatever the new images come in.
        by_folder = self.settings.groups == "folders" and not (self._earlier and is_list(path))
        return read_labelled(
            path, columns=columns, known=self.known_classes, folder_groups=by_folder
        )

    def read(
        self,
        images: Sequence[Any],
        labels: Sequence[Label],
        groups: Sequence[str | None] | None = None,
        *,
        skip_unreadable: bool = False,
    ) -> SupportSet:
        groups = [None] * len(images) if groups is None else groups
        if len(groups) != len(images):
            raise InputError(f"There are {len(images)} images but {len(groups)} groups.")
        decoding = self.decoding
        if self._earlier:
            decoding = with_one_scale(decoding, images)
            images, labels, groups = with_kept_images(
                self._earlier, images, labels, groups, decoding
            )
        return SupportSet.of(
            images,
            labels,
            self.image_size,
            groups=groups,
            is_grouped=self.settings.groups != "none",
            decoding=decoding,
            skip_unreadable=skip_unreadable,
            max_memory=self._host_limit,
            progress=self.progress,
        )

    def names_of(self, classes: Sequence[Label]) -> Tensor | None:
        """The embeddings of the classes' names, if the method reads them or `auto` can try them."""
        may_try = self.settings.method == "auto" and self.backbone.text_tower is not None
        if (self.method.reads_names or may_try) and tuple(classes) not in self._names:
            wording, encoder, found = self._wording, self.frozen.encoder, None
            try:
                wording.check_table(classes)
                with own_modes(encoder.device):
                    found = wording.embed(encoder, wording.sentences(classes))
            except InputError as error:
                were_used = self._earlier and "wording" in self._earlier.training
                if self.method.reads_names or wording.stated() or were_used:
                    raise
                logger.warning("The class names are left out. %s", error)
            self._names[tuple(classes)] = found
        return self._names.get(tuple(classes))

    def start(self, support: SupportSet, features: Tensor | None = None) -> Start:
        """Fit `instant`, and review the support set. It is encoded unless `features` are given."""
        names = self.names_of(support.classes)  # First, since it is quicker to fail.
        with own_modes(self.frozen.encoder.device):
            features = self._encode(support) if features is None else features
            made_up, taps = self._encode_probes(), self.frozen.tapped(features)
            name, solution, on_names = self._solve(support, taps, names)
            instant, found = self._check(support, name, solution, taps, self.frozen.tapped(made_up))
        if self._calibrate and instant.held_out is None:
            raise InputError(
                "Calibrating holds images out, so it needs a class with images of two different "
                "objects, and is best with five of each. Add images, or leave out --calibrate. "
                "If different objects were taken for near-copies, add --groups none."
            )
        return Start(support, features, made_up, instant, found, on_names)

    def finish(self, start: Start) -> tuple[Model, str | None]:
        """The model that the settings ask for, and why `auto` chose its method, if it did."""
        settings, kept, reason = self.settings, start.instant, None
        names = self.names_of(start.support.classes)
        tuning = Tuning(
            start.support, self.frozen, start.features, start.probes, settings, self.progress, names
        )
        with own_modes(self.frozen.encoder.device):
            if settings.method == "auto":
                kept, reason = auto.choose(start.instant, tuning, self._seconds_an_image)
                if start.on_names and kept is start.instant:
                    reason = f"{start.on_names}, and {reason}"
            elif self.method is not start.instant.method:
                is_checked = settings.validate or self._calibrate
                held_out = tuning.cross_validate(self.method) if is_checked else None
                kept = tuning.fit(self.name, self.method, held_out, calibrate=self._calibrate)
        return self._model(start.support, kept), reason

    def _solve(
        self, support: SupportSet, taps: Tensor, names: Tensor | None
    ) -> tuple[str, Solution, str | None]:
        """`instant` or the user's own `Instant`, by name, and what `auto` finds of the names."""
        name, head = self.name, self.method.head
        if not isinstance(head, Instant):
            name, head = "instant", Instant()
        labels, widths = support.labels, self.frozen.widths
        solution = head.fit(taps, widths, labels, support.groups, support.identities)
        if names is not None and isinstance(head, InstantWithNames):
            return name, head.with_names(solution, taps, names), None
        if names is None or self.settings.method != "auto":
            return name, solution, None

        named = InstantWithNames().with_names(solution, taps, names)
        right = int((named.cosines.targets.argmax(dim=1) == named.labels).sum())
        alone = f"(alone they label {right} of {len(named.labels)} images correctly)"
        if named.is_helped():
            return _NAMED, named, f"the class names help {alone}"
        return name, solution, f"the class names are not seen to help {alone}"

    def _check(
        self, support: SupportSet, name: str, solution: Solution, taps: Tensor, made_up: Tensor
    ) -> tuple[Candidate, list[Suspect]]:
        """Hold out each group, calibrate on that, and find the labels that look wrong."""
        method = self.method if name == self.name else METHODS[name]
        labels, groups, widths = support.labels, support.groups, self.frozen.widths
        fitted = Fitted(UNADAPTED, solution.readout(), taps=self.frozen.taps)
        rows, logits = solution.held_out()
        if not len(rows):
            return Candidate(name, method, fitted, None), []

        pooled = widths[:POOLED_TAPS]
        outline = Outline(taps[solution.rows, : sum(pooled)], made_up, pooled, solution.labels)
        nearness, contrast = outline.held_out(solution.groups)
        scored = torch.isin(solution.rows, rows)
        held_out = HeldOut(logits, nearness[scored], contrast[scored], labels[rows], groups[rows])
        suspects = find_suspects(support, held_out, rows, taps, solution.scales)
        return Candidate(name, method, fitted, held_out).calibrated(outline), suspects

    def _encode(self, support: SupportSet) -> Tensor:
        """The frozen features, in one tensor that is never copied."""
        pixels, columns = support.pixels, self.frozen.columns
        meter, features = Meter("encoding", len(pixels), self.progress), None
        for batch in pixels.split(64):
            part = self.frozen.encode(batch)
            if features is None:
                spare = spare_bytes(torch.device("cpu"), self._host_limit)
                require_room_to_solve(len(pixels), len(support.classes), columns, spare)
                features = part.new_empty(len(pixels), columns)
            features[meter.done : meter.done + len(batch)] = part
            meter.advance(len(batch))
        assert features is not None
        return features

    def _encode_probes(self) -> Tensor:
        """Once. They are also the measure of this machine's speed, now that it is warm."""
        if self._probes is None:
            pixels, began = torch.from_numpy(probes(self.image_size)), time.perf_counter()
            self._probes = self.frozen.encode(pixels)
            self._seconds_an_image = (time.perf_counter() - began) / len(pixels)
        return self._probes

    def _model(self, support: SupportSet, kept: Candidate) -> Model:
        settings, thumbnails = self.settings, list(map(thumbnail, support.pixels.numpy()))
        training: dict[str, Any] = {
            "method": kept.name,
            "parts": kept.method.describe(),
            "settings": {key: getattr(settings, key) for key in (*SETTINGS, "seed")},
            "precision": self._precision,
            "images_per_class": support.counts(),
            "digests": support.digests(),
            "hashes": short_hashes(thumbnails, support.groups.numpy()),
            "held_out": kept.held_out and kept.held_out.estimate().as_json(),
            "rejection_is_weak": kept.rejection_is_weak,
            "version": __version__,
        }
        if kept.method.reads_names or self._wording.stated():
            training["wording"] = self._wording.stated()
        if self._earlier and self._earlier.reject is not None:
            training["reject"] = self._earlier.reject
        flags = {key: getattr(settings, key) for key in _KEPT_FLAGS}
        flags["method"] = settings.method if isinstance(settings.method, str) else CUSTOM
        return Model(
            backbone=self.backbone,
            image_size=self.image_size,
            adaptation=kept.fitted.adaptation.map(Tensor.cpu),
            readout=kept.fitted.readout.to("cpu"),
            classes=support.classes,
            training=as_json(training),
            taps=kept.fitted.taps,
            decoding=support.decoding,
            calibration=kept.calibration,
            kept=keep(support, as_json(flags)) if settings.keep_images else None,
        )


def _checked_method(settings: FitSettings, name: str | Method) -> Method:
    """The method, once every flag that needs no backbone has been checked."""
    if name == CUSTOM:
        raise InputError("A model file does not keep your own Method. Give that as `method`.")
    if not isinstance(name, Method):
        require_choice("method", re.split("[+@]", str(name))[0], ["auto", *METHODS])
    require_integer("--seed", settings.seed, 0, 2**63 - 1)
    require_choice("--groups", settings.groups, GROUPINGS)
    require_choice("--compile", settings.compile, COMPILE_CHOICES)
    if settings.time_limit is not None:
        require_between("--time-limit", settings.time_limit, 0)
    given = {key: getattr(settings, key) for key in SETTINGS}
    if settings.method == "auto":
        choose_method(auto.candidate(settings), **given)
    return choose_method(name, **given)
