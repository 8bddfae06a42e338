"""From the names of classes to sentences, and from those to one embedding for each class."""

import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.backbones import Encoder
from fsl_wfrm.backbones.text import embed_texts
from fsl_wfrm.errors import InputError, quoted
from fsl_wfrm.images.folders import File
from fsl_wfrm.images.names import Label, class_key, tidy
from fsl_wfrm.images.tables import read_table
from fsl_wfrm.settings import PROMPT, OtherNames, Prompts

logger = logging.getLogger(__name__)

_NUMBERED = re.compile(r"(?P<number>n\d{8}|\d+)(?P<mark>[.)_ -])[_ -]*(?P<rest>[^\W\d].*)")


class Wording:
    """The flags --prompt and --names, checked. No sentence goes through the text tower twice."""

    def __init__(self, prompt: Prompts = None, names: OtherNames = None) -> None:
        self.prompts, self.names = _prompts(prompt), _other_names(names)
        self._embedded: dict[str, Tensor] = {}

    def stated(self) -> dict[str, Any]:
        """Those that are not the defaults, as JSON that gives this wording again."""
        stated = {"prompt": self.prompts, "names": self.names}
        return {flag: value for flag, value in stated.items() if value not in ([PROMPT], {})}

    def sentences(self, classes: Sequence[Label]) -> list[list[str]]:
        """Each class's names, in each of the prompts."""
        sentences = []
        for label, own in zip(classes, readable(classes), strict=True):
            names = self.names.get(_key(label), [own])
            sentences.append([p.replace("{}", name) for name in names for p in self.prompts])
        return sentences

    def embed(self, encoder: Encoder, sentences: Sequence[Sequence[str]]) -> Tensor:
        """[way, width], on the CPU: the direction of the mean of each class's `sentences`."""
        if new := sorted({text for own in sentences for text in own} - self._embedded.keys()):
            found = embed_texts(encoder.backbone, new, encoder.device)
            self._embedded |= zip(new, found, strict=True)
        means = [torch.stack([self._embedded[text] for text in own]).mean(0) for own in sentences]
        return F.normalize(torch.stack(means))

    def check_table(self, classes: Iterable[Label]) -> None:
        """A table may cover more classes than these, but a row that fits none may be a slip."""
        known = set(map(_key, classes))
        unused = [label for label in self.names if label not in known]
        if unused and len(unused) == len(self.names):
            raise InputError(
                f"--names gives words for {quoted(unused[:3])}, but the classes are such as "
                f"{quoted(sorted(known)[:3])}. Spell them as the folders or labels do."
            )
        if unused:
            logger.warning("No class fits %d in --names: %s.", len(unused), quoted(unused[:5]))


def readable(classes: Sequence[Label]) -> list[str]:
    """As a person would read them: "004.Groove_billed_Ani" is "Groove billed Ani"."""
    names = [tidy(str(label)) for label in classes]
    spaced = []
    for name in _without_numbering(names):
        words = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name)  # As in AnnualCrop.
        words = re.sub(r"[_/]|(?<=[^\W\d])-(?=[^\W\d])", " ", words)
        spaced.append(tidy(words))
    return spaced


def _without_numbering(names: list[str]) -> list[str]:
    """Numbers stay unless they plainly count the classes, since "50 cent" needs its own."""
    found = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    numbers, rests = [own["number"] for own in found], [own["rest"] for own in found]
    if len(set(rests)) < len(names):
        return names
    if any(number.startswith(("0", "n")) for number in numbers):
        return rests
    is_list = all(own["mark"] in ".)" for own in found)
    counts_from_one = set(numbers) == {str(count + 1) for count in range(len(names))}
    return rests if is_list or counts_from_one else names


def _key(label: Label) -> str:
    """A spreadsheet saves the class 00014 as 14."""
    return re.sub(r"^0+(?=\d+$)", "", class_key(label))


def _prompts(given: Prompts) -> list[str]:
    prompts = [] if given is None else _texts("--prompt", given)
    for prompt in prompts:
        if "{}" not in prompt:
            raise InputError(
                f'--prompt needs {{}} where the name goes, as in "{PROMPT}", but is "{prompt}".'
            )
    return sorted(set(prompts)) or [PROMPT]


def _other_names(given: OtherNames) -> dict[str, list[str]]:
    if isinstance(given, Mapping):
        pairs = [(label, name) for label, own in given.items() for name in _texts("names", own)]
    elif isinstance(given, str | os.PathLike) and Path(given).is_file():
        rows = read_table(File.at(Path(given)), "class", "name")
        pairs = [(cells["class"], cells["name"]) for _, cells in rows]
        if not pairs:
            raise InputError(f"{given} has no rows below its header. Add one for each other name.")
    elif given is None:
        pairs = []
    else:
        raise InputError(
            f'--names takes a CSV file with the columns "class" and "name", and "{given}" is not a '
            "file. In Python it may also be a dictionary."
        )
    table: dict[str, list[str]] = {}
    for label, name in sorted({(_key(label), tidy(name)) for label, name in pairs}):
        table.setdefault(label, []).append(name)
    return table


def _texts(flag: str, given: Any) -> list[str]:
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(text, str) and text.strip() for text in texts):
        raise InputError(f"{flag} takes some text or a list of texts, not {given!r}.")
    return list(map(str, texts))
