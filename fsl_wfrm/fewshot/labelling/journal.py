"""What the user has decided, as a log of actions that only grows. docs/formats.md describes it."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fsl_wfrm.errors import InputError

Action = dict[str, Any]
Verdict = Literal["label", "none", "skip"]


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    label: str | None
    is_check: bool
    """Whether the image measures the model. Once it does, it is never learned from."""
    is_reviewed: bool
    """Whether the user gave this label on a second look."""
    revision: int


class Step(NamedTuple):
    """An action that can be undone, with what it replaced."""

    revision: int
    action: Action
    classes: list[str]
    decisions: dict[str, Decision | None]


class Journal:
    """Its state changes only once the action is on disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.revision = 0
        """How many actions there have been, undoing included."""
        self.classes: list[str] = []
        self.decisions: dict[str, Decision] = {}
        """By image, the latest last."""
        self.steps: list[Step] = []
        # What follows the last line's end was cut short by a kill, and so was never shown.
        *lines, _ = path.read_bytes().split(b"\n")
        self._length = sum(len(line) + 1 for line in lines)
        for number, line in enumerate(lines, start=1):
            try:
                self._apply(json.loads(line))
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise InputError(
                    f"Line {number} of {path} is damaged. Mend or delete that line, or start a "
                    f"new project with --labels {path.with_name('labels.csv')}."
                ) from error

    def imported(self) -> dict[str, str]:
        """The label that each image last came in with, whatever has become of it since."""
        imports = (step.action for step in self.steps if step.action["action"] == "import")
        return {image: own for action in imports for image, own in action["labels"].items()}

    def record(self, action: Action) -> None:
        line = json.dumps(action).encode() + b"\n"
        with self.path.open("r+b") as file:
            file.truncate(self._length)
            file.seek(self._length)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._length += len(line)
        self._apply(action)

    def _apply(self, action: Action) -> None:
        self.revision += 1
        if action["action"] == "undo":
            _, _, self.classes, earlier = self.steps.pop()
            self._set(earlier)
            return
        classes, changes = self._changes(action)
        earlier = {image: self.decisions.get(image) for image in changes}
        self.steps.append(Step(self.revision, action, self.classes, earlier))
        self.classes = classes
        self._set(changes)

    def _changes(self, action: Action) -> tuple[list[str], dict[str, Decision | None]]:
        """The classes after an action, and the decisions that it makes."""
        match action["action"]:
            case "label" | "import":
                labels = action["labels"]
                classes = list(dict.fromkeys([*self.classes, *labels.values()]))
                return classes, {i: self._decide(i, "label", labels[i], action) for i in labels}
            case "none" | "skip" as verdict:
                images = action["images"]
                return self.classes, {i: self._decide(i, verdict, None, action) for i in images}
            case "add":
                return [*self.classes, *action["classes"]], {}
            case "remove":
                return [name for name in self.classes if name != action["class"]], {}
            case "rename" | "merge":
                old, new = action["class"], action["to"]
                if new in self.classes:
                    classes = [name for name in self.classes if name != old]
                else:
                    classes = [new if name == old else name for name in self.classes]
                moved = {i: own for i, own in self.decisions.items() if own.label == old}
                return classes, {image: replace(own, label=new) for image, own in moved.items()}
        raise ValueError(action["action"])

    def _decide(self, image: str, verdict: Verdict, label: str | None, action: Action) -> Decision:
        earlier = self.decisions.get(image)
        is_check = action.get("check", False) or (earlier is not None and earlier.is_check)
        is_reviewed = action["action"] == "label" and bool(earlier and earlier.label)
        return Decision(verdict, label, is_check, is_reviewed, self.revision)

    def _set(self, decisions: dict[str, Decision | None]) -> None:
        for image, decision in decisions.items():
            self.decisions.pop(image, None)
            if decision is not None:
                self.decisions[image] = decision


def describe(action: Action) -> str:
    """In the past tense, for "Undo"."""
    images = action.get("labels") or action.get("images", ())
    counted = "1 image" if len(images) == 1 else f"{len(images):,} images"
    match action["action"]:
        case "label":
            return f"Labelled {counted} “{next(iter(images.values()))}”"
        case "import":
            return f"Brought in the labels of {counted}"
        case "none":
            return f"Marked {counted} “none of these”"
        case "skip":
            return f"Skipped {counted}"
        case "add":
            return "Added " + ", ".join(f"“{name}”" for name in action["classes"])
        case "remove":
            return f"Removed “{action['class']}”"
        case "rename":
            return f"Renamed “{action['class']}” to “{action['to']}”"
    return f"Merged “{action['class']}” into “{action['to']}”"
