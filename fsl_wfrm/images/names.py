"""When two labels name one class, and when a label names none."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import permutations
from typing import TypeVar

from fsl_wfrm.errors import quoted

logger = logging.getLogger(__name__)

Label = str | int | float | bool
L = TypeVar("L", bound=Label)

NONE_OF_THESE = "none of these"
"""The folder of images that a model has turned away."""

# As R, pandas, SQL and spreadsheets write a missing value. "None" and "Na" may well be classes.
_MISSING = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "nan", "NaN", "NULL", "null", r"\N", "(none)"}
_UNLABELLED = re.compile(rf"(?i)unlabell?ed|{NONE_OF_THESE}")


def is_unlabelled(label: str, known: Iterable[Label] = ()) -> bool:
    return bool(label in _MISSING or _UNLABELLED.fullmatch(label)) and label not in known


def group_named(text: str) -> str | None:
    """A missing value stands for no group."""
    return None if tidy(text) in _MISSING | {"None"} else tidy(text)


def tidy(name: str) -> str:
    """Spaces of every kind look alike, and so do the two ways to store an accent."""
    visible = re.sub("[\ufeff\u200b\u2060]", "", unicodedata.normalize("NFC", name))
    return " ".join(visible.split())


def class_key(label: Label) -> str:
    """Equal for the spellings of one class, such as 1 and "1.0", or "cat" and "cat "."""
    name = re.sub("[\uff00-\uffef]+", lambda m: unicodedata.normalize("NFKC", m[0]), str(label))
    name = tidy(name)
    if re.fullmatch(r"-?\d\.\d+e\+\d\d", name):  # As NumPy writes every number.
        name = str(float(name))
    return re.sub(r"^(-?\d+)\.0+$", r"\1", name)


def one_spelling(labels: Sequence[L], known: Iterable[L] = ()) -> list[L]:
    """Each label as the `known` classes spell it, or else in the shortest of its spellings."""
    known = list(known)
    spellings = sorted(set(labels), key=lambda label: (len(str(label)), str(label)))
    chosen: dict[str, L] = {}
    for label in [*known, *spellings]:
        chosen.setdefault(class_key(label), label)
    # A stored model may have two spellings as two classes.
    spelled = {label: label if label in known else chosen[class_key(label)] for label in spellings}

    alike: dict[str, list[L]] = {}
    for key, label in chosen.items():
        shortest = key.rstrip("0") if re.fullmatch(r"-?\d+\.\d+", key) else key
        alike.setdefault(shortest.casefold().removesuffix("."), []).append(label)
    for names in alike.values():
        if len(names) > 1 and any(name not in known for name in names):
            logger.warning("%s count as separate classes. If they are one, rename.", quoted(names))
    return [spelled[label] for label in labels]


def joined_labels(labels: Iterable[str]) -> set[str]:
    """Those that string other labels together, such as "cat;dog" beside "cat" and "dog"."""
    parts = {label: _parts(label) for label in labels}
    several = {label for label in parts if len(parts[label]) > 1}
    if _are_tags(parts.values()):
        return several
    alone = {name for label in parts if label not in several for name in parts[label]}
    return {label for label in several if label.endswith(("']", '"]}')) or {*parts[label]} <= alone}


def _parts(label: str) -> list[str]:
    """Python writes a list as ['cat', 'dog'], and Label Studio as {"choices": ["cat", "dog"]}."""
    pieces = re.split(r"""^{"choices":|[][}'";,|]""", label)
    pieces = [piece.strip() for piece in pieces if piece.strip()]
    return pieces if len(pieces) > 1 or label.startswith(("[", "{")) else label.split()


def _are_tags(labels: Collection[list[str]]) -> bool:
    """Whether a few words are freely combined, as in "clear road" and "clear farm road water".

    Names such as "toy poodle" and "Focus ST" only add to one end of another name.
    """
    if len(labels) <= len({word for label in labels for word in label}):
        return False
    return any(
        set(short) < set(long) and short not in (long[: len(short)], long[-len(short) :])
        for short, long in permutations(filter(None, labels), 2)
    )


def warn_of_unlabelled(source: object, counts: Counter[str]) -> None:
    if counts:
        logger.warning(
            "Leaving out %d unlabelled image(s) of %s, marked %s. If that is a class, rename it.",
            counts.total(),
            source,
            quoted(sorted(counts)),
        )
