"""When two labels name one class, and when a label names none."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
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


def tidy(name: str) -> str:
    """Spaces of every kind look alike, and so do the two ways to store an accent."""
    visible = re.sub("[\ufeff\u200b\u2060]", "", unicodedata.normalize("NFC", name))
    return " ".join(visible.split())


def class_key(label: Label) -> str:
    """Equal for the spellings of one class, such as 1 and "1.0", or "cat" and "cat "."""
    name = re.sub("[\uff00-\uffef]+", lambda m: unicodedata.normalize("NFKC", m[0]), str(label))
    return re.sub(r"^(-?\d+)\.0+$", r"\1", tidy(name))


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
        alike.setdefault(key.casefold().removesuffix("."), []).append(label)
    for names in alike.values():
        if len(names) > 1 and any(name not in known for name in names):
            logger.warning("%s count as separate classes. If they are one, rename.", quoted(names))
    return [spelled[label] for label in labels]


def joined_labels(labels: Iterable[str]) -> set[str]:
    """Those that only string other labels together, such as "cat;dog" beside "cat" and "dog"."""
    # Label Studio writes {"choices": ["cat", "dog"]}.
    parts = {
        label: {part.strip() for part in re.split(r"""^{"choices":|[][}'";,|]""", label)} - {""}
        for label in labels
    }
    alone = {name for names in parts.values() if len(names) == 1 for name in names}
    parts = {
        label: names if len(names) > 1 else set(label.split()) for label, names in parts.items()
    }
    return {label for label, names in parts.items() if len(names) > 1 and names <= alone}


def warn_of_unlabelled(source: object, counts: Counter[str]) -> None:
    if counts:
        logger.warning(
            "Leaving out %d unlabelled image(s) of %s, marked %s. If that is a class, rename it.",
            counts.total(),
            source,
            quoted(sorted(counts)),
        )
