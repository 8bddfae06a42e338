"""From the names and flags that a user gives to the methods that run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from numbers import Real
from typing import Any

from fsl_wfrm.errors import InputError, require_between, require_choice
from fsl_wfrm.fewshot.methods import paper
from fsl_wfrm.fewshot.methods.method import METHODS, ON_SEEN_DATA, SEEN_DATASETS, Method
from fsl_wfrm.results.names import FIELD, SETTINGS, join_name, parse_name
from fsl_wfrm.risk import PERTURBATIONS, WFRM, with_strength
from fsl_wfrm.runtime.arguments import as_list

PAPER = "paper"

Methods = str | Iterable[str] | Mapping[str, str | Method]


def choose_method(
    name: str | Method,
    *,
    steps: int | None = None,
    lr: float | None = None,
    rho: float | None = None,
    alpha: float | None = None,
    seen: bool = False,
) -> Method:
    """The method, with each given setting applied if it has it and its name does not set it.

    Args:
        name: Such as "wfrm" or "lora+wfrm@rho=5", or a `Method` to change.
        steps: Fine-tuning steps.
        lr: The learning rate.
        rho: The perturbation's radius.
        alpha: The weight of the perturbed loss.
        seen: Give its form for a dataset that the backbone was pretrained on.
    """
    given = {"steps": steps, "lr": lr, "rho": rho, "alpha": alpha}
    if isinstance(name, Method):
        return _configured(name, given)
    base, own = parse_name(str(name))
    method = _named(base, ON_SEEN_DATA if seen else METHODS)
    if lacking := [setting for setting in own if not _has(method, setting)]:
        raise InputError(f'The method {base} has no {lacking[0]}. Leave it out of "{name}".')
    return _configured(method, given | own)


@dataclass(frozen=True)
class Choice:
    """One row of a run."""

    method: Method
    has_paper_rate: bool = False
    on_seen_data: Method | None = None
    """What runs on the `seen` datasets, if that differs."""
    seen: tuple[str, ...] = ()

    def on(self, dataset: str, paper_rate: float | None) -> Method:
        method = self.on_seen_data if self.on_seen_data and dataset in self.seen else self.method
        return choose_method(method, lr=paper_rate) if self.has_paper_rate else method

    def describe(self) -> dict[str, Any]:
        description = self.method.describe()
        if self.on_seen_data:
            parts = self.on_seen_data.describe().items()
            changed = {role: part for role, part in parts if part != description[role]}
            description["seen"] = {"datasets": list(self.seen), **changed}
        if self.has_paper_rate:
            description["schedule"]["lr"] = PAPER
        return description


def choose_rows(
    methods: Methods,
    seen: Sequence[str] = SEEN_DATASETS,
    sweep: Mapping[str, Any] | None = None,
    **flags: Any,
) -> dict[str, Choice]:
    """A row for each method and each combination of the values of those settings that it has.

    The settings are the `flags`, and the parts' fields in `sweep`, such as "head.smoothing".
    """
    paper_rates = isinstance(flags.get("lr"), str) and flags["lr"].strip() == PAPER
    given = {k: v for k, v in flags.items() if v is not None and not (k == "lr" and paper_rates)}
    values = {setting: _values(setting, value) for setting, value in given.items()}
    labelled = _labelled(methods)
    sources = [source for _, source in labelled]
    values |= {key: _field_values(key, own, sources) for key, own in (sweep or {}).items()}
    rows: dict[str, Choice] = {}
    for label, source in labelled:
        base, shown = parse_name(label)
        start = choose_method(source)
        own = {} if isinstance(source, Method) else parse_name(str(source))[1]
        if shown and source != label:
            raise InputError(f'Leave the @ out of the name "{label}", and set the method itself.')
        used = {k: v for k, v in values.items() if k not in own and _has(start, k)}
        for combination in product(*used.values()):
            settings = dict(zip(used, combination, strict=True))
            swept = {k: v for k, v in settings.items() if len(used[k]) > 1 or k not in SETTINGS}
            method = _configured(start, settings)
            gentler = _configured(choose_method(source, seen=True), settings)
            row = Choice(method, paper_rates and "lr" not in own and paper.has_rates(start))
            if seen and gentler != method:
                row = replace(row, on_seen_data=gentler, seen=tuple(sorted(seen)))
            rows[join_name(base, shown | swept)] = row
    return rows


def _labelled(methods: Methods) -> list[tuple[str, str | Method]]:
    if isinstance(methods, Mapping):
        for label in methods:
            if not isinstance(label, str) or not label.strip():
                raise InputError(f"A method's name must be some text, not {label!r}.")
        return list(methods.items())
    names = as_list(methods)
    if not all(isinstance(name, str) for name in names):
        raise InputError('Give your own methods names, as in methods={"mine": method}.')
    return [(name.strip(), name.strip()) for name in names]


def _values(setting: str, given: Any) -> list[Any]:
    kind, items = int if setting == "steps" else float, as_list(given)
    try:
        items = [kind(item) if isinstance(item, str) else item for item in items]
    except ValueError:
        items = []
    if not items:
        number = "a whole number" if kind is int else "a number"
        raise InputError(f'--{setting} must be {number}, or several with commas, not "{given}".')
    for item in items:
        choose_method("wfrm", **{setting: item})  # Refused even if no method would use it.
    return sorted(set(map(kind, items)))


def _field_values(setting: str, given: Any, sources: Sequence[str | Method]) -> list[Any]:
    chosen = [choose_method(source) for source in sources]
    if not FIELD.fullmatch(str(setting)) or not any(_has(method, setting) for method in chosen):
        raise InputError(
            f'No method has the field "{setting}". Name a part and one of its fields, as in '
            'sweep={"head.smoothing": [0, 0.1]}.'
        )
    items = as_list(given)
    if not items or any(not isinstance(item, Real | str) or "@" in str(item) for item in items):
        raise InputError(f"Sweep {setting} over numbers, or text with no @: not {given!r}.")
    # As its row's name gives it back, so that the same name always means the same method.
    return [parse_name(join_name("", {setting: item}))[1][setting] for item in items]


def _named(name: str, table: Mapping[str, Method]) -> Method:
    if name in table:
        return table[name]
    base, _, perturbation = name.partition("+")
    require_choice("method", base, table)
    method = table[base]
    if perturbation == "names":
        raise InputError(f'There is no "{name}". Only instant takes +names.')
    require_choice("perturbation", perturbation, PERTURBATIONS)
    if method.perturbation is not None or not method.learns:
        reason = "is already perturbed" if method.learns else "is not trained"
        raise InputError(f'There is no "{name}", since {base} {reason}. Leave out the +.')
    return replace(method, perturbation=PERTURBATIONS[perturbation])


def _has(method: Method, setting: str) -> bool:
    if setting not in SETTINGS:
        role, field = setting.split(".")
        part = method.parts().get(role)
        return part is not None and field in [own.name for own in fields(part)]
    return method.learns and (setting in ("steps", "lr") or method.perturbation is not None)


def _configured(method: Method, settings: Mapping[str, Any]) -> Method:
    for setting in sorted(settings.keys() - set(SETTINGS)):
        method = _with_field(method, setting, settings[setting])
    settings = dict.fromkeys(SETTINGS) | dict(settings)
    # Bad values are refused even where this method would not use them.
    timing: dict[str, Any] = {
        key: settings[key] for key in ("steps", "lr") if settings[key] is not None
    }
    schedule = replace(method.schedule, **timing)
    try:
        strength = with_strength(method.perturbation or WFRM(), settings["rho"], settings["alpha"])
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from error
    require_between("--rho", strength.rho, 0)
    if not method.learns:
        return method
    return replace(method, schedule=schedule, perturbation=method.perturbation and strength)


def _with_field(method: Method, setting: str, value: Any) -> Method:
    role, field = setting.split(".")
    part = method.parts()[role]
    now = getattr(part, field)
    if isinstance(value, str) and not isinstance(now, str | None):
        raise InputError(f'{setting} takes a value like {now!r}, not "{value}".')
    try:
        return replace(method, **{role: replace(part, **{field: value})})
    except (TypeError, ValueError) as error:
        raise InputError(f"{setting} cannot be {value}: {error}") from error
