"""What `--method auto` chooses. docs/fit.md states the rule."""

from fsl_wfrm.backbones.encoder import Encoder
from fsl_wfrm.fewshot.fitting.review import Estimate
from fsl_wfrm.fewshot.methods.method import METHODS, Method
from fsl_wfrm.runtime.devices import is_gpu

GOOD_FROM = 95
# Images × tokens × weights, and not seconds, so that a busy machine makes the same choice. This is
# about 50 images through DINOv2-small at 224 pixels.
_CPU_WORK = 2.9e11
_GPU_WORK = 30 * _CPU_WORK
_PASSES_A_STEP = 2.6
_OTHER_PASSES = 3


def choose(
    held_out: Estimate | None, images: int, encoder: Encoder, rho: float | None = None
) -> tuple[str, str]:
    """The method and the reason, from `instant`'s held-out accuracy."""
    if held_out is None:
        return "instant", "with one image a class, nothing shows whether fine-tuning is needed"
    if held_out.accuracy >= GOOD_FROM:
        return "instant", "the frozen model already tells these classes apart"
    # The rho of wfrm-plus is a share, so a larger one is in the units of wfrm.
    tuned = "wfrm" if rho is not None and rho > 1 else "wfrm-plus"
    if lacking := METHODS[tuned].lacks(encoder):
        return "instant", f"{tuned} needs {lacking}"
    weights = sum(weight.numel() for weight in encoder.backbone.model.parameters())
    work = _GPU_WORK if is_gpu(encoder.device) else _CPU_WORK
    if images > (most := int(work / (encoder.token_count * weights))):
        return "instant", (
            f"fine-tuning more than {most} images is slow on this device. --method {tuned} "
            "may be more accurate"
        )
    reason = f"the held-out accuracy is below {GOOD_FROM}% and the job is small"
    return tuned, f"{reason}, and wfrm-plus takes no rho above 1" if tuned == "wfrm" else reason


def tuning_time(method: Method, encoding_seconds: float) -> str:
    """Roughly how long fine-tuning takes, from how long the same images took to encode."""
    seconds = encoding_seconds * (_PASSES_A_STEP * method.schedule.steps + _OTHER_PASSES)
    if seconds < 10:
        return "a few seconds"
    return f"about {seconds:.0f} seconds" if seconds < 120 else f"about {seconds / 60:.0f} minutes"
