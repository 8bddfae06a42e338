"""A method is a combination of parts. This is the table of their names."""

import logging
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from fsl_wfrm.adapters.adapter import Adapter
from fsl_wfrm.adapters.ett import ETT
from fsl_wfrm.adapters.lora import LoRA
from fsl_wfrm.adapters.scaleshift import ScaleShift, ScaleShiftOrNorms
from fsl_wfrm.adapters.tsa import TSA
from fsl_wfrm.adapters.weights import AllWeights, LayerNorms, NormsAndTokens
from fsl_wfrm.backbones import Encoder
from fsl_wfrm.backbones.text import A_TEXT_TOWER
from fsl_wfrm.errors import InputError
from fsl_wfrm.fewshot.methods.blend import Blend
from fsl_wfrm.fewshot.methods.deta import DETA, Regions
from fsl_wfrm.fewshot.methods.gda import GDA
from fsl_wfrm.fewshot.methods.heads import (
    EuclideanPrototypes,
    Head,
    Linear,
    Prototypes,
    ProxyAnchor,
)
from fsl_wfrm.fewshot.methods.instant import Instant
from fsl_wfrm.fewshot.methods.names import InstantWithNames
from fsl_wfrm.fewshot.methods.schedule import Schedule
from fsl_wfrm.fewshot.methods.tipadapter import TipAdapter
from fsl_wfrm.fewshot.methods.views import Views
from fsl_wfrm.fewshot.methods.zeroshot import NamedHead, ZeroShot
from fsl_wfrm.risk import FGSM, WFRM, Perturbation, RelativeWFRM
from fsl_wfrm.runtime.arguments import as_json

logger = logging.getLogger(__name__)

_KINDS = {"perturbation": Perturbation, "schedule": Schedule, "views": Views, "blend": Blend}


@dataclass(frozen=True)
class Method:
    """Without an adapter, the backbone encodes each image once, and only the head can learn."""

    adapter: Adapter | None
    head: Head | Instant | NamedHead
    perturbation: Perturbation | None = None
    schedule: Schedule = field(default_factory=Schedule)
    views: Views | None = None
    blend: Blend | None = None

    def __post_init__(self) -> None:
        if self.views is not None and self.adapter is None:
            raise InputError("Views need an adapter, since frozen images are encoded only once.")
        if self.blend is not None and self.adapter is None:
            raise InputError("A Blend needs an adapter, since it mixes tuned and frozen features.")
        self.describe()
        if isinstance(self.head, Instant | NamedHead) and (self.learns or self.perturbation):
            raise InputError(
                f"{type(self.head).__name__} is solved in closed form. Give it no adapter, no "
                "perturbation and Schedule(steps=0)."
            )

    @property
    def learns(self) -> bool:
        return self.adapter is not None or self.schedule.steps > 0

    @property
    def reads_names(self) -> bool:
        return isinstance(self.head, InstantWithNames | NamedHead)

    @property
    def is_built_in(self) -> bool:
        """Whether no part is of a user's own class."""
        parts = (part for part in self.parts().values() if part is not None)
        return all(type(part).__module__.startswith("fsl_wfrm.") for part in parts)

    def lacks(self, encoder: Encoder) -> str | None:
        """What it needs and this backbone does not have."""
        if self.reads_names and encoder.backbone.text_tower is None:
            return A_TEXT_TOWER
        return getattr(self.adapter, "lacks", lambda _: None)(encoder)

    def parts(self) -> dict[str, Any]:
        return {part.name: getattr(self, part.name) for part in fields(self)}

    def describe(self) -> dict[str, Any]:
        """Every setting, as JSON, for storing beside the results."""
        required = ("head", "schedule")
        return {
            role: None if part is None and role not in required else _describe(role, part)
            for role, part in self.parts().items()
        }


def _describe(role: str, part: Any) -> dict[str, Any]:
    needed = _KINDS.get(role)
    # An undecorated subclass would inherit its parent's fields, and hide its own from the record.
    is_dataclass = "__dataclass_fields__" in vars(type(part))
    starts = hasattr(part, "start") or (role == "head" and isinstance(part, Instant | NamedHead))
    if not is_dataclass or not (isinstance(part, needed) if needed else starts):
        kind = f"that is a {needed.__name__}" if needed else "with a method `start`"
        raise InputError(
            f"A method's {role} must be an instance of a dataclass {kind}, not {part!r}."
        )
    try:
        return {"type": type(part).__name__, **as_json(asdict(part))}
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"The fields of {type(part).__name__} are stored with its results, so they must be "
            "numbers, text, or lists of those."
        ) from error


def _one_rate(lr: float, **others: Any) -> Schedule:
    return Schedule(lr=lr, adapter_lr_ratio=1.0, eps=1e-8, **others)


def _adadelta(lr: float, **others: Any) -> Schedule:
    return Schedule(lr=lr, adapter_weight_decay=0.0, eps=1e-6, optimiser="adadelta", **others)


_ETT = Method(ETT(), Prototypes())
_COSINE = Prototypes(projection=False)
_PMF = Method(
    NormsAndTokens(),
    _COSINE,
    schedule=_one_rate(1e-3, steps=100, adapter_weight_decay=0.0),
    views=Views(
        translation=0.125,
        brightness=0.5,
        saturation=1.0,
        contrast=0.5,
        clean_prototypes=True,
        flip=0.5,
        skip=0.1,
    ),
)
# docs/results.md has the tuning behind the rates that no paper gives.
METHODS = {
    "protonet": Method(None, _COSINE, schedule=Schedule(steps=0)),
    "protonet-euclidean": Method(None, EuclideanPrototypes(), schedule=Schedule(steps=0)),
    "instant": Method(None, Instant(), schedule=Schedule(steps=0)),
    "ett": _ETT,
    "fgsm-f": replace(_ETT, perturbation=FGSM()),
    "wfrm": replace(_ETT, perturbation=WFRM()),
    "wfrm-plus": Method(
        ScaleShiftOrNorms(),
        _COSINE,
        RelativeWFRM(rho=0.7, centred=True),
        _one_rate(4.5e-3, steps=14, adapter_weight_decay=0.0, momentum=0.7, anneal=True),
        Views(crop=0.25),
        Blend(),
    ),
    "dipa": Method(
        ScaleShift(),
        ProxyAnchor(unit_features=True),
        schedule=_one_rate(
            5e-3, steps=80, adapter_weight_decay=0.0, head_lr_ratio=1000.0, optimiser="nadam"
        ),
    ),
    "ln-tune": Method(LayerNorms(), _COSINE, schedule=_one_rate(3e-3)),
    "lora": Method(LoRA(), _COSINE, schedule=_one_rate(3e-4)),
    "linear-probe": Method(None, Linear(), schedule=_one_rate(3e-3)),
    "pmf": _PMF,
    "full": replace(_PMF, adapter=AllWeights(), schedule=replace(_PMF.schedule, lr=1e-6)),
    "url": Method(None, Prototypes(), schedule=_adadelta(1.0)),
    "tsa": Method(TSA(), Prototypes(), schedule=_adadelta(1.0, adapter_lr_ratio=0.5)),
    "deta": Method(
        AllWeights(), DETA(), schedule=_adadelta(1e-3, adapter_lr_ratio=1.0), views=Regions()
    ),
    "zero-shot": Method(None, ZeroShot(), schedule=Schedule(steps=0)),
    "instant+names": Method(None, InstantWithNames(), schedule=Schedule(steps=0)),
    "tip-adapter": Method(None, TipAdapter(), schedule=Schedule(steps=0)),
    "gda": Method(None, GDA(), schedule=Schedule(steps=0)),
}
ON_SEEN_DATA = METHODS | {
    "dipa": replace(METHODS["dipa"], adapter=ScaleShift(blocks=7)),
    "url": replace(METHODS["url"], schedule=_adadelta(0.1)),
    "tsa": replace(METHODS["tsa"], schedule=_adadelta(0.1, adapter_lr_ratio=0.5)),
}
"""Three methods' authors tune less on a dataset that the backbone was pretrained on."""
SEEN_DATASETS = ("ilsvrc_2012", "mini_imagenet", "tiered_imagenet")
"""ImageNet and its subsets, which nearly every public backbone has seen."""


def require_runnable(name: str, method: Method, encoder: Encoder) -> None:
    if lacking := method.lacks(encoder):
        others = ", ".join(known for known, own in METHODS.items() if not own.lacks(encoder))
        raise InputError(
            f'{name} cannot run on "{encoder.backbone.name}", since it needs {lacking}. Give '
            f"--method one of those that can: {others}. Add +wfrm to perturb one, as in full+wfrm."
        )
    if isinstance(method.views, Regions) and method.schedule.steps <= method.views.warm_up:
        logger.warning(
            "%s weighs no image in its first %d steps, and has only %d. Raise --steps.",
            name,
            method.views.warm_up,
            method.schedule.steps,
        )
