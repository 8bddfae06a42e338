"""The flags of `fit`, which are the parameters of `FewShotClassifier`. It imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fsl_wfrm.settings import Hardware, Naming, Pretrained, flag

if TYPE_CHECKING:
    from fsl_wfrm.fewshot.methods.method import Method


@dataclass(frozen=True)
class FitSettings(Hardware, Naming, Pretrained):
    method: "str | Method" = flag(  # noqa: RUF009
        "auto",
        "auto is instant, unless the class names or fine-tuning prove better. Or give any method "
        "of `evaluate`, such as instant, protonet, wfrm or wfrm-plus.",
    )
    groups: str = flag(
        "auto",
        "Which images are held out together. auto: near-copies, and those that a list's `group` "
        "column joins. folders: also those in one subfolder of a class. none: only exact copies.",
    )
    time_limit: float | None = flag(
        None,
        "How long auto may spend on fine-tuning. [default: 600 on a GPU, or else 0]",
        "SECONDS",
    )
    validate: bool = flag(
        False, "Cross-validate a method other than instant, at five times the cost."
    )
    calibrate: bool = flag(False, "Likewise, and calibrate it. auto and instant always do.")
    keep_images: bool = flag(False, "Put the support images in the file, for --update.")
    pixel_range: str | Sequence[float] | None = flag(
        None, "Such as 0,1023 for ten bits. [default: the file's depth]", "BLACK,WHITE"
    )
    bands: str | int | Sequence[int] | None = flag(
        None, "The bands to use as grey, or as red, green and blue: 4,3,2.", "N,..."
    )
    seed: int = flag(0, "Fixes everything that is drawn at random.")
    steps: int | None = flag(None, "Fine-tuning steps. [default: the method's]")
    lr: float | None = flag(None, "Learning rate. [default: the method's]")
    rho: float | None = flag(None, "Perturbation radius. [default: the method's]")
    alpha: float | None = flag(None, "Weight of the perturbed loss. [default: 0.5]")
