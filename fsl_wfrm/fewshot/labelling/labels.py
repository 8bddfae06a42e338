"""Labelling: what the user can do to images and classes. None of it needs a backbone."""

import os
import threading
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from fsl_wfrm.errors import InputError, quoted
from fsl_wfrm.fewshot.labelling.journal import Action, Journal, Verdict
from fsl_wfrm.fewshot.labelling.pool import Pool
from fsl_wfrm.fewshot.labelling.storage import Storage, relative
from fsl_wfrm.images.labelled import read_labelled
from fsl_wfrm.images.names import class_key, is_unlabelled, joined_labels, tidy

_LONGEST_NAME = 200

Images = str | Iterable[str]


class Labels:
    """An image is named by its path from the folder. Each action is on disk when it returns."""

    def __init__(
        self,
        folder: Path,
        names: list[str],
        storage: Storage,
        source: Path | None = None,
        columns: str | None = None,
    ) -> None:
        """`names` are the folder's images. `source` has labels to bring in."""
        self.lock = threading.RLock()
        """For threads that share the project. It is held during each action."""
        self.storage, self.journal = storage, Journal(storage.actions)
        self._require_own(folder, set(names))
        self.in_folder = names
        incoming = {} if source is None else self._incoming(folder, source, columns)
        # Labels that were brought in may be of images elsewhere, which join the pool.
        others = {*self.journal.decisions, *incoming} - {*names}
        others = {n for n in others if _is_outside(n) and (n in incoming or (folder / n).exists())}
        self.pool = Pool(folder, [*names, *others])
        storage.update(folder=relative(folder, storage.root))
        if incoming:
            self._record({"action": "import", "labels": incoming})
        self.write_list()

    @property
    def classes(self) -> list[str]:
        """In the order that they were added."""
        return list(self.journal.classes)

    @property
    def labels(self) -> dict[str, str]:
        """The class of each image that is learned from, as in labels.csv."""
        with self.lock:
            return {
                name: decision.label
                for name, decision in self.journal.decisions.items()
                if decision.label is not None and not decision.is_check and self._is_usable(name)
            }

    @property
    def problems(self) -> dict[str, str]:
        """Why each image that cannot be used cannot. Any label of it is kept for when it can."""
        with self.lock:
            gone = [name for name in self.journal.decisions if name not in self.pool.positions]
        return dict.fromkeys(gone, "it is no longer there") | self.pool.unreadable

    def decided(self, verdict: Verdict, label: str | None = None) -> list[str]:
        """The images given this "label", or marked "none" or "skip". The latest come first."""
        with self.lock:
            return [
                name
                for name, own in reversed(self.journal.decisions.items())
                if (own.verdict, own.label) == (verdict, label)
                and not own.is_check
                and self._is_usable(name)
            ]

    def label(self, images: Images, label: str, *, check: bool = False) -> None:
        """Give `images` a `label`, which may be new. With `check` they are never learned from."""
        with self.lock:
            name = self._spelled(label)
            labels = dict.fromkeys(self._names(images), name)
            self._record({"action": "label", "labels": labels, "check": check})

    def mark_none(self, images: Images, *, check: bool = False) -> None:
        """The `images` belong to none of the classes. `check` is for those from `to_check`."""
        self._record({"action": "none", "images": self._names(images), "check": check})

    def skip(self, images: Images, *, check: bool = False) -> None:
        """The `images` are not suggested again. `check` is for those from `to_check`."""
        self._record({"action": "skip", "images": self._names(images), "check": check})

    def add_classes(self, names: Iterable[str]) -> None:
        """Add those of the `names` that are not classes yet."""
        with self.lock:
            classes = self.classes
            for name in [names] if isinstance(names, str) else names:
                if (spelled := self._spelled(name, classes)) not in classes:
                    classes.append(spelled)
            if new := classes[len(self.journal.classes) :]:
                self._record({"action": "add", "classes": new})

    def rename_class(self, old: str, new: str) -> None:
        """Give the class `old` the name `new`, which no other class may have."""
        with self.lock:
            others = self._without(old)
            if (name := self._spelled(new, others)) in others:
                raise InputError(f'There is already a class "{name}". Merge the two instead.')
            if name != old:
                self._record({"action": "rename", "class": old, "to": name})

    def merge_classes(self, old: str, into: str) -> None:
        """Move the images of the class `old` to the class `into`, and remove `old`."""
        with self.lock:
            if into not in self._without(old):
                raise InputError(f'There is no other class "{into}". Choose another.')
            self._record({"action": "merge", "class": old, "to": into})

    def remove_class(self, name: str) -> None:
        """Remove the class `name`, which must have no images."""
        with self.lock:
            self._without(name)
            if count := Counter(own.label for own in self.journal.decisions.values())[name]:
                raise InputError(f'"{name}" has {count} image(s). Move them, or merge the class.')
            self._record({"action": "remove", "class": name})

    def undo(self) -> list[str]:
        """Take back the latest action, even an earlier launch's. Returns the images it changed."""
        with self.lock:
            if not self.journal.steps:
                raise InputError("There is nothing to undo.")
            images = list(self.journal.steps[-1].decisions)
            self._record({"action": "undo"})
            return images

    def write_list(self) -> None:
        with self.lock:
            self.storage.write_labels({self.pool.path(n): own for n, own in self.labels.items()})

    def _record(self, action: Action) -> None:
        with self.lock:
            self.storage.require_open()
            self.journal.record(action)
            self.write_list()

    def _is_usable(self, name: str) -> bool:
        return name in self.pool.positions and name not in self.pool.unreadable

    def _names(self, images: Images) -> list[str]:
        names = [images] if isinstance(images, str) else list(images)
        if not names:
            raise InputError("Give at least one image.")
        for name in names:
            if name not in self.pool.positions:
                raise InputError(
                    f"{name} is not one of the project's images. Give its path from "
                    f"{self.pool.folder}, as a string."
                )
        return names

    def _without(self, name: str) -> list[str]:
        if name not in self.journal.classes:
            raise InputError(f'There is no class "{name}". Choose from: {quoted(self.classes)}.')
        return [other for other in self.journal.classes if other != name]

    def _spelled(self, text: str, classes: list[str] | None = None) -> str:
        """As the class that it names is spelled, or else as a list will give it back."""
        name, classes = tidy(str(text)), self.classes if classes is None else classes
        for known in classes:
            if class_key(known) == class_key(name):
                return known
        if not name or len(name) > _LONGEST_NAME or any(map(_is_unprintable, name)):
            raise InputError(f"A class's name needs 1 to {_LONGEST_NAME} printable characters.")
        if is_unlabelled(name):
            raise InputError(f'In a list, "{name}" means that there is no label. Choose another.')
        if joined := joined_labels([*classes, name]) - joined_labels(classes):
            raise InputError(
                f"In a list, {quoted(sorted(joined))} would be read as several labels, since each "
                "part would be a class too. Join the parts with + or a hyphen."
            )
        return name

    def _require_own(self, folder: Path, names: set[str]) -> None:
        """Another folder's images may have the same names, and must not get these labels."""
        decided = [name for name in self.journal.decisions if not _is_outside(name)]
        own = (self.storage.root / self.storage.settings.get("folder", folder)).resolve()
        has_moved = not own.exists() and 2 * len(names.intersection(decided)) > len(decided)
        if decided and own != folder and not has_moved:
            raise InputError(
                f"{self.storage.root} holds the labels of {own}, and not of {folder}. Give that "
                "folder, wherever it is now, or another --out."
            )

    def _incoming(self, folder: Path, source: Path, columns: str | None) -> dict[str, str]:
        """Those that have not come in before, so that a repeated command undoes no correction."""
        if source.suffix.lower() == ".zip":
            raise InputError(f"A list cannot refer to the images in {source}. Unpack it.")
        files, labels, _ = read_labelled(source, columns=columns, known=self.classes)
        by_target = {os.path.realpath(folder / name): name for name in self.in_folder}
        classes, incoming = self.classes, dict[str, str]()
        for file, label in zip(files, labels, strict=True):
            target = os.path.realpath(file.name)
            name = by_target.get(target) or relative(Path(target), folder)
            if (spelled := self._spelled(label, classes)) not in classes:
                classes.append(spelled)
            if incoming.setdefault(name, spelled) != spelled:
                raise InputError(f"{source} gives {file.name} two labels. Keep one.")
        earlier = self.journal.imported()
        standing = {name: own.label for name, own in self.journal.decisions.items()}
        return {
            n: own for n, own in incoming.items() if own not in (earlier.get(n), standing.get(n))
        }


def _is_outside(name: str) -> bool:
    return name.startswith("../") or Path(name).is_absolute()


def _is_unprintable(character: str) -> bool:
    """Control codes and stray bytes, but not the joiners that some scripts and emoji need."""
    return unicodedata.category(character) in ("Cc", "Cs")
