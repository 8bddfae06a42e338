"""Defaults and groups of flags, each stated once. Nothing here needs torch.

A field of a group is a flag of every command that `cli.expand.takes` the group, and a keyword of
the function that the command calls. A flag of a single command is declared in its file in `cli/`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from os import PathLike
from typing import Any, TypeVar

T = TypeVar("T")

BACKBONE = "dinov2-small"
IMAGE_SIZE = 224
"""For a backbone that has no fixed size of its own."""
GROUPINGS = ("auto", "folders", "none")

BACKBONES = f"{BACKBONE}, dino-vits16, a timm model, a Hugging Face repository, or a local path."
PROMPT = "a photo of {}."

Prompts = str | Sequence[str] | None
OtherNames = str | PathLike[str] | Mapping[Any, str | Sequence[str]] | None


def flag(default: T, help: str, metavar: str | None = None) -> T:
    return field(default=default, metadata={"help": help, "metavar": metavar})


def gather(group: type[T], values: Mapping[str, Any]) -> T:
    """A group, from those of the `values` that it has. Its other fields keep their defaults."""
    names = [own.name for own in fields(group)]  # type: ignore[arg-type]
    return group(**{name: values[name] for name in names if name in values})


@dataclass(frozen=True)
class Sampling:
    """Which episodes are drawn."""

    split: str = flag("test", "train, val or test.")
    protocol: str = flag("standard", "standard, varying-way-5-shot, 5-way-1-shot or all-way.")
    way: int | None = flag(None, "Classes per episode. [default: Meta-Dataset's rule]")
    shot: int | None = flag(None, "Support images per class. [default: likewise]")
    query: int | None = flag(None, "Query images per class. [default: up to 10]")
    flat: bool = flag(False, "Ignore the hierarchy of classes, such as alphabets.")
    image_sampling: str | None = flag(
        None, "uniform, or the official buffer. [default: uniform, except --paper]"
    )
    disjoint: bool = flag(False, "Draw episodes that share no image, while images last.")
    seed: int = flag(0, "Fixes everything that is drawn at random.")


@dataclass(frozen=True)
class Pretrained:
    """The backbone, and the size of its images."""

    backbone: str | PathLike[str] = flag(BACKBONE, BACKBONES)
    image_size: int | None = flag(
        None, f"Pixels a side. [default: the backbone's if that is fixed, or else {IMAGE_SIZE}]"
    )


@dataclass(frozen=True)
class Naming:
    """How class names are put to a backbone's text tower."""

    prompt: Prompts = flag(
        None, f"A sentence with {{}} for the name. Repeat it for several. [default: {PROMPT}]"
    )
    names: OtherNames = flag(
        None, "A table with the columns class and name, of other words for a class.", "FILE.csv"
    )


@dataclass(frozen=True)
class Hardware:
    """Where the work runs, and how."""

    device: str = flag("auto", "auto, cpu, cuda, cuda:N or mps.")
    precision: str = flag("auto", "auto, fp32, bf16 or fp16. auto follows the hardware.")
    compile: str = flag(
        "auto", "auto, on or off. auto compiles the ViT's block for long jobs on a GPU."
    )
    max_memory: str | int | None = flag(
        None, "Stay under a size such as 4GB. [default: what is free]", "SIZE"
    )
