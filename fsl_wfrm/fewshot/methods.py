"""A method is a combination of parts. This is the table of their names."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from fsl_wfrm.adapters.adapter import Adapter
from fsl_wfrm.adapters.ett import ETT
from fsl_wfrm.errors import InputError, require_choice, require_integer, require_positive
from fsl_wfrm.fewshot.heads import Prototypes
from fsl_wfrm.risk import FGSM, WFRM, Perturbation, with_strength


@dataclass(frozen=True)
class Schedule:
    """AdamW on the whole support set. The head has the full rate and is never decayed."""

    steps: int = 40
    lr: float = 1e-3
    adapter_lr_ratio: float = 0.5
    adapter_weight_decay: float = 0.01
    eps: float = 1e-4

    def __post_init__(self) -> None:
        require_integer("--steps", self.steps, 0)
        require_positive("--lr", self.lr)


@dataclass(frozen=True)
class Method:
    """Without an adapter, a method is frozen: it takes no steps."""

    adapter: Adapter | None
    head: Prototypes
    perturbation: Perturbation | None = None
    schedule: Schedule = Schedule()

    def describe(self) -> dict[str, Any]:
        """Every setting, as JSON, for storing beside the results."""
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        return {
            name: None if part is None else {"type": type(part).__name__, **asdict(part)}
            for name, part in parts.items()
        }


_ETT = Method(adapter=ETT(), head=Prototypes())
METHODS = {
    "protonet": Method(adapter=None, head=Prototypes(projection=False), schedule=Schedule(steps=0)),
    "ett": _ETT,
    "fgsm-f": replace(_ETT, perturbation=FGSM()),
    "wfrm": replace(_ETT, perturbation=WFRM()),
}


def choose_method(
    name: str,
    *,
    steps: int | None = None,
    lr: float | None = None,
    rho: float | None = None,
    alpha: float | None = None,
) -> Method:
    """The named method, with each given setting applied if the method has it."""
    require_choice("method", name, METHODS)
    method = METHODS[name]
    # Bad values are refused even where this method would not use them.
    schedule = replace(
        method.schedule,
        steps=method.schedule.steps if steps is None else steps,
        lr=method.schedule.lr if lr is None else lr,
    )
    try:
        perturbation = with_strength(method.perturbation or WFRM(), rho, alpha)
    except ValueError as error:
        raise InputError(str(error)) from error
    if method.adapter is None:
        return method
    return replace(method, schedule=schedule, perturbation=method.perturbation and perturbation)
