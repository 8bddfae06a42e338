"""From a folder of unlabelled images to a model. The page of `label` only calls this."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from fsl_wfrm.errors import InputError, require_integer
from fsl_wfrm.fewshot.fitting.fitter import Fitter
from fsl_wfrm.fewshot.fitting.flags import FitSettings
from fsl_wfrm.fewshot.fitting.review import Suspect
from fsl_wfrm.fewshot.labelling.checking import Check, check, held_back
from fsl_wfrm.fewshot.labelling.choosing import choose, is_time_for_doubt, margins
from fsl_wfrm.fewshot.labelling.labels import Labels
from fsl_wfrm.fewshot.labelling.learning import Guess, Guesses, Learned
from fsl_wfrm.fewshot.labelling.pool import list_images
from fsl_wfrm.fewshot.labelling.storage import Storage, relative
from fsl_wfrm.fewshot.methods.wording import Wording
from fsl_wfrm.images.options import Decoding
from fsl_wfrm.images.pixels import with_one_scale
from fsl_wfrm.inspection.listing import list_predictions
from fsl_wfrm.model.export import export_onnx
from fsl_wfrm.model.file import save_model
from fsl_wfrm.runtime.arguments import StrPath
from fsl_wfrm.runtime.atomic import is_of_kind
from fsl_wfrm.runtime.devices import choose_device
from fsl_wfrm.settings import BACKBONE, Prompts

FIRST_IMAGES = 100
"""Suggestions wait for so many, since the first few would say little of the pool."""


class LabelProject(Labels):
    """The images of `folder`, with their labels, features and model, which are kept in `out`.

    Settings that are left out stay as the project last had them. Opening it encodes nothing: call
    `encode`. Close it, or use it in a `with` block. An image is named by its path from the folder.

    Args:
        folder: The images to label.
        out: The project's folder.
        classes: Classes to start with.
        labels: Class folders or a list, whose labels are brought in.
        columns: That list's columns of paths and labels, as "PATH,LABEL".
        backbone: An alias, a timm name, a Hugging Face repository or a local path.
        image_size: Pixels a side. By default the backbone's own if that is fixed, or else 224.
        prompt: A sentence with {} for a class's name, or several, for a CLIP or a SigLIP.
        pixel_range: The values of black and white, such as (0, 1023).
        bands: The bands to use, counted from 1, such as (4, 3, 2).
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
    """

    def __init__(
        self,
        folder: StrPath,
        out: StrPath,
        *,
        classes: Iterable[str] = (),
        labels: StrPath | None = None,
        columns: str | None = None,
        backbone: StrPath | None = None,
        image_size: int | None = None,
        prompt: Prompts = None,
        pixel_range: str | Sequence[float] | None = None,
        bands: str | int | Sequence[int] | None = None,
        device: str = "auto",
    ) -> None:
        self._device = choose_device(device)
        self._backbone, self._size = backbone, image_size
        self._prompts = None if prompt is None else Wording(prompt).prompts
        self._stated = Decoding.of(pixel_range, bands).stated()
        folder = Path(folder).resolve()
        images = list_images(folder)
        storage = Storage(Path(out))
        try:
            source = None if labels is None else Path(labels)
            super().__init__(folder, images, storage, source, columns)
            # As with labels, a repeated command must not bring back what has been renamed.
            names = [classes] if isinstance(classes, str) else list(classes)
            earlier = storage.settings.get("classes", ())
            self.add_classes(name for name in names if name not in earlier)
            storage.update(classes=sorted({*names, *earlier}))
        except BaseException:
            storage.close()
            raise
        self._held_back = held_back(self.in_folder)
        self._model_lock = threading.RLock()
        self._learned: Learned | None = None
        self._saved: dict[str, str] | None = None
        self._guessed: tuple[tuple[int, int], Guesses | None] = (-1, -1), None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Bring the model up to date, unless that needs images to be encoded, and unlock."""
        try:
            if self.storage.is_open and self.pool.is_open and self.is_model_due:
                self.save_model()
        finally:
            self.pool.close()
            self.storage.close()

    # Encoding

    def prepare(self) -> None:
        """Load the backbone and the features that were kept. Whatever needs them calls this."""
        with self.pool.encoder_lock:
            self.storage.require_open()
            if self.pool.is_open:
                return
            root, stored = self.storage.root, self.storage.settings
            source = self._backbone or stored.get("backbone") or BACKBONE
            if self._backbone is None and stored.get("backbone_path"):
                source = (root / stored["backbone_path"]).resolve()
            stated = stored.get("decoding", {}) | self._stated
            prompts = self._prompts or stored.get("prompt")
            settings = FitSettings(
                time_limit=0,
                prompt=prompts,
                backbone=source,
                image_size=stored.get("image_size") if self._size is None else self._size,
                device=str(self._device),
                **stated,
            )
            fitter = Fitter(settings)
            fitter.decoding = with_one_scale(fitter.decoding, map(self.pool.path, self.pool.names))
            self.pool.open(root, fitter)
            where: dict[str, Any] = {"backbone": str(source), "backbone_path": None}
            if Path(source).exists():
                where = {"backbone": None, "backbone_path": relative(Path(source).resolve(), root)}
            with self.lock:
                self.storage.update(
                    **where, image_size=fitter.image_size, decoding=stated, prompt=prompts
                )

    def encode(self, count: int | None = None) -> int:
        """Encode `count` more images, or all, labelled ones first. Returns how many are left."""
        self.prepare()
        pool = self.pool
        with self.lock:
            urgent = list(filter(pool.is_waiting, self.journal.decisions))
        wanted = len(pool.names) if count is None else count
        self._encode(list(dict.fromkeys([*urgent, *pool.waiting(wanted)]))[:wanted])
        return self.images_left

    @property
    def images_left(self) -> int:
        pool = self.pool
        given_up = sum(name not in pool.rows for name in list(pool.unreadable))
        return len(pool.names) - len(pool.rows) - given_up

    @property
    def is_ready(self) -> bool:
        """Whether enough images are encoded to suggest some."""
        pool = self.pool
        return pool.is_open and (len(pool.rows) >= FIRST_IMAGES or not self.images_left)

    @property
    def batch_size(self) -> int:
        """On a CPU, few enough that a label need not wait long for the cores."""
        return 8 if self._device.type == "cpu" else 64

    def _encode(self, names: Sequence[str]) -> None:
        problems = len(self.pool.unreadable)
        for start in range(0, len(names), self.batch_size):
            self.pool.encode(names[start : start + self.batch_size])
        if len(self.pool.unreadable) > problems:
            self.write_list()

    # What to label

    def suggest(self, count: int = 20, *, first: str | None = None) -> list[Guess]:
        """The `count` encoded images that are most worth labelling, best first.

        An unlabelled image that is given as `first` takes the lead, and the rest allow for it.
        """
        require_integer("count", count, 1)
        with self.lock:
            guesses = self._guesses()
            sketches = self.pool.sketches[: self._guessed[0][1]]
            decisions = {n: own for n, own in self.journal.decisions.items() if not own.is_check}
            labels, logits = self.labels, None
            if guesses and is_time_for_doubt(len(labels), len(guesses.classes)):
                logits = guesses.logits
                # Without a class of their own, images like these would stay doubtful for ever.
                if strangers := [name for name, own in decisions.items() if own.verdict == "none"]:
                    wider = self._fit_guesses(sketches, labels | dict.fromkeys(strangers, ""))
                    logits = (wider or guesses).logits
            candidates = self._undecided(len(sketches))
            rows = [row for row in self._rows([first or ""], len(sketches)) if row in candidates]
            known = self._rows([*decisions, *([first] if first and rows else [])], len(sketches))
            picks = choose(
                sketches,
                self.pool.widths,
                count - len(rows),
                labelled=known,
                candidates=candidates,
                logits=logits,
            )
            return [self._guess(guesses, int(row)) for row in [*rows, *picks]]

    def predicted(self, label: str, count: int | None = None) -> list[Guess]:
        """Up to `count` unlabelled images that the model gives this `label`, least sure first."""
        with self.lock:
            self._without(label)
            guesses = self._guesses()
            if guesses is None or label not in guesses.classes:
                return []
            rows = self._undecided(len(guesses.logits))
            rows = rows[guesses.logits[rows].argmax(dim=1) == guesses.classes.index(label)]
            logits = guesses.logits[rows]
            sureness = logits.double().softmax(dim=1).amax(dim=1) + 1e-9 * margins(logits)
            rows = rows[sureness.argsort(stable=True)[:count]]
            return [self._guess(guesses, row) for row in rows.tolist()]

    def predicted_counts(self) -> Counter[str]:
        """How many unlabelled images the model puts in each class."""
        with self.lock:
            if (guesses := self._guesses()) is None:
                return Counter()
            choices = guesses.logits[self._undecided(len(guesses.logits))].argmax(dim=1)
            return Counter(dict(zip(guesses.classes, choices.bincount().tolist(), strict=False)))

    def to_check(self, count: int = 20) -> list[str]:
        """Up to `count` random images that were held back. Label them with `check=True`."""
        with self.lock:
            left = (name for name in self._held_back if name not in self.journal.decisions)
            return [name for name in left if name not in self.pool.unreadable][:count]

    def _guesses(self) -> Guesses | None:
        if not self.pool.is_open:
            raise InputError("No image is encoded yet. Call `encode` first.")
        sketches = self.pool.sketches
        if self._guessed[0] != (state := (self.journal.revision, len(sketches))):
            self._guessed = state, self._fit_guesses(sketches, self.labels, self._class_names())
        return self._guessed[1]

    def _class_names(self) -> dict[str, Tensor] | None:
        """The embedding of each class's name, if the backbone has a text tower."""
        classes = sorted(self.classes)
        found = self.pool.fitter.names_of(classes) if len(classes) > 1 else None
        if found is None or found.shape[1] != self.pool.widths[0]:
            return None
        return dict(zip(classes, found, strict=True))

    def _fit_guesses(
        self, sketches: Tensor, labels: dict[str, str], names: dict[str, Tensor] | None = None
    ) -> Guesses | None:
        rows = {self.pool.rows.get(name, len(sketches)): label for name, label in labels.items()}
        encoded = {row: label for row, label in rows.items() if row < len(sketches)}
        return Guesses.fit(sketches, self.pool.widths, encoded, names)

    def _guess(self, guesses: Guesses | None, row: int) -> Guess:
        name = self.pool.encoded[row]
        return guesses.of(name, row) if guesses else Guess(name, None, None)

    def _rows(self, names: Iterable[str], encoded: int) -> Tensor:
        rows = (self.pool.rows.get(name, encoded) for name in names)
        return torch.tensor([row for row in rows if row < encoded], dtype=torch.long)

    def _undecided(self, encoded: int) -> Tensor:
        """The rows that may be shown with a guess."""
        is_open = torch.ones(encoded, dtype=torch.bool)
        others = [*self.journal.decisions, *self._held_back, *self.pool.unreadable]
        is_open[self._rows(others, encoded)] = False
        return is_open.nonzero()[:, 0]

    # The model

    @property
    def is_model_saved(self) -> bool:
        return self.labels == self._saved

    @property
    def is_model_due(self) -> bool:
        """Whether model.safetensors lags behind labels whose images are all encoded."""
        return not self.is_model_saved and not any(map(self.pool.is_waiting, self.labels))

    def save_model(self) -> Path | None:
        """Bring model.safetensors up to date. With fewer than two classes there is none."""
        return None if self._learn() is None else self.storage.model

    def suspects(self) -> list[Suspect]:
        """Labels that may be wrong, worst first. To keep one, give it again."""
        learned = self._learn()
        with self.lock:
            settled = {name for name, own in self.journal.decisions.items() if own.is_reviewed}
        return [own for own in (learned.suspects if learned else []) if own.path not in settled]

    def check(self) -> Check:
        """The saved model's accuracy on the check images that are labelled."""
        learned = self._learn()
        with self.lock:
            decisions = {name: own for name, own in self.journal.decisions.items() if own.is_check}
        self._encode(list(filter(self.pool.is_waiting, decisions)))
        return check(
            self.pool, learned, {n: decisions[n] for n in decisions if n in self.pool.rows}
        )

    def predictions(self, style: str = "csv") -> Iterator[str]:
        """The lines that `predict` would print for the whole folder, in the format `style`."""
        learned = self._require_model()
        self.encode()
        names = [name for name in self.in_folder if name in self.pool.rows]
        return list_predictions(learned.predict(self.pool, names), learned.model.classes, style, 1)

    def export(self, path: StrPath) -> None:
        """Write the model as one ONNX file."""
        learned = self._require_model()
        with self._model_lock, self.pool.encoder_lock:  # Tracing swaps the backbone's weights.
            export_onnx(learned.model, Path(path))

    def _require_model(self) -> Learned:
        if (learned := self._learn()) is None:
            raise InputError("There is no model yet. Label images of at least two classes.")
        return learned

    def _learn(self) -> Learned | None:
        if not self.pool.is_open:
            self.prepare()
        with self._model_lock:
            self.storage.require_open()
            if (labels := self.labels) == self._saved:
                return self._learned
            self._encode(list(filter(self.pool.is_waiting, labels)))
            self.pool.pixels(list(labels))
            self.write_list()  # Some may have proved unreadable.
            labels = {name: labels[name] for name in labels if self._is_usable(name)}
            path, learned = self.storage.model, None
            if len(set(labels.values())) > 1:
                learned = Learned.fit(self.pool, labels)
                save_model(learned.model, path)
            elif path.is_file() and is_of_kind(path, "a model"):
                path.unlink()
            self._learned, self._saved = learned, labels
            return learned
