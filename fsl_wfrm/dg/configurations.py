"""From flags to methods, and from a method to its configurations.

A method is an algorithm with a perturbation. Lists and searches give it several configurations.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from itertools import product
from typing import Any

from fsl_wfrm.dg.algorithms.base import Algorithm
from fsl_wfrm.dg.algorithms.choosing import (
    OF_PERTURBATION,
    OF_SCHEDULE,
    Algorithms,
    Options,
    choose_algorithms,
    option_key,
    read_options,
)
from fsl_wfrm.dg.algorithms.search import Draw
from fsl_wfrm.dg.domains.domain import generator
from fsl_wfrm.dg.network.objective import Objective
from fsl_wfrm.dg.network.schedule import Schedule
from fsl_wfrm.dg.recipes import Recipe
from fsl_wfrm.errors import InputError
from fsl_wfrm.risk import PERTURBATIONS, with_strength
from fsl_wfrm.runtime.arguments import Names, as_json, choices, numbers

Values = dict[str, Any]

# Here FGSM may act on pixels too, so its name has no "-f" for features.
_KINDS = {name.removesuffix("-f"): kind for name, kind in PERTURBATIONS.items()}
_PERTURBATION_NAMES = ("none", *_KINDS, *(f"{kind}-pixels" for kind in _KINDS))
_LISTED = ("lr", "weight_decay", "classifier_weight_decay", "dropout", "rho", "alpha")


@dataclass(frozen=True)
class Configuration:
    algorithm: Algorithm
    objective: Objective
    schedule: Schedule
    warm_start: "Configuration | None" = None

    def describe(self) -> dict[str, Any]:
        """Every setting, as JSON."""
        objective, perturbation = self.objective, None
        if objective.perturbation is not None:
            perturbation = {
                "type": type(objective.perturbation).__name__,
                **asdict(objective.perturbation),
                "on_pixels": objective.on_pixels,
                "clamp": objective.clamp,
            }
        return {
            "algorithm": self.algorithm.describe(),
            "perturbation": perturbation,
            "schedule": asdict(self.schedule),
            "warm_start": self.warm_start and self.warm_start.describe(),
        }


@dataclass(frozen=True)
class Method:
    """An algorithm and a perturbation, with every configuration that selection chooses among."""

    label: str
    algorithm: Algorithm
    perturbation: str
    recipe: Recipe
    given: Mapping[str, list[Any]]
    """The values of the settings that override the recipe. Those that do not apply are ignored."""
    width: int = 1
    """Of the features. This and the next are set once the backbone is known."""
    pixels: int = 1
    """The numbers in an image."""

    @property
    def name(self) -> str:
        return self.label + ("" if self.perturbation == "none" else f"+{self.perturbation}")

    def lists(self) -> dict[str, list[Any]]:
        return {k: v for k, v in sorted(self._settings.items()) if len(v) > 1 and self._has(k)}

    def searched(self) -> list[str]:
        """A setting that was given is not drawn."""
        return [
            k
            for k in sorted(self._space)
            if self.recipe.search > 1 and self._has(k) and k not in self.given
        ]

    def candidates(self, seed: int) -> list[Values]:
        """For each configuration, the values that vary. A search starts with the recipe's."""
        space, lists = self._space, self.lists()
        drawn = [
            {name: space[name](generator(seed, "search", draw, name)) for name in self.searched()}
            for draw in range(1, self.recipe.search if self.searched() else 1)
        ]
        for values in drawn:
            if "rho" in values:
                values["rho"] = self._radius(values["rho"])
        grid = [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]
        return [values | point for values in [{}, *drawn] for point in grid]

    def configuration(self, varying: Values) -> Configuration:
        values = {name: own[0] for name, own in self._settings.items() if self._has(name)} | varying
        own = {name: values[key] for key, name in self._options.items() if key in values}
        algorithm, warm_start = replace(self.algorithm, **own), None
        if first := algorithm.starts_from():
            warm_start = Configuration(first, Objective(), self._schedule({}, values))
        changes = algorithm.recipe_schedules.get(self.recipe.name, {})  # Not for its warm start.
        schedule = self._schedule(dict(changes), values)
        return Configuration(algorithm, self._objective(values), schedule, warm_start)

    def describe(self) -> dict[str, Any]:
        first = self.candidates(0)
        return self.configuration(first[0]).describe() | {
            "lists": self.lists(),
            "searched": self.searched(),
            "configurations": len(first),
        }

    @property
    def _settings(self) -> dict[str, list[Any]]:
        """What was given, and the recipe's own list where nothing was."""
        if self.perturbation != "none":
            usual = {"rho": [self._radius(length) for length in self.recipe.radii]}
        elif "classifier_weight_decay" in self.given:
            usual = {}
        else:
            usual = {"weight_decay": list(self.recipe.decays)}
        return {name: values for name, values in usual.items() if values} | dict(self.given)

    @property
    def _options(self) -> dict[str, str]:
        return {option_key(self.label, own.name): own.name for own in fields(self.algorithm)}

    @property
    def _space(self) -> dict[str, Draw]:
        own = {option_key(self.label, name): draw for name, draw in self.algorithm.space.items()}
        space = {**self.recipe.space, **own}
        found = {k: space.get(draw) if isinstance(draw, str) else draw for k, draw in space.items()}
        return {name: draw for name, draw in found.items() if callable(draw)}

    def _has(self, name: str) -> bool:
        if name in OF_PERTURBATION:
            return self.perturbation != "none"
        return name in OF_SCHEDULE or name in self._options

    def _schedule(self, changes: Values, values: Values) -> Schedule:
        changes = changes | {name: values[name] for name in OF_SCHEDULE if name in values}
        if "batch_size" in values:
            changes["shared_batch"] = False
        for length, other in (("steps", "epochs"), ("epochs", "steps")):
            if length in values:
                changes[other] = None
        return replace(self.recipe.schedule, **changes)

    def _objective(self, values: Values) -> Objective:
        if self.perturbation == "none":
            return Objective()
        kind, _, level = self.perturbation.partition("-")
        rho = values.get("rho", self._radius(self.recipe.rho))
        try:
            perturbation = with_strength(_KINDS[kind], rho, values.get("alpha"))
        except ValueError as error:
            raise InputError(str(error)) from error
        return Objective(perturbation, bool(level), not level and values.get("clamp", False))

    def _radius(self, length: float) -> float:
        """The ρ at which this perturbation has an L2 length of `length`."""
        dimensions = {"fgsm": self.width, "fgsm-pixels": self.pixels}
        return length / math.sqrt(dimensions.get(self.perturbation, 1))


def choose_methods(
    recipe: Recipe, algorithm: Algorithms, perturbation: Names, options: Options, flags: Values
) -> list[Method]:
    """Each algorithm with each perturbation. `flags` may set the schedule and the perturbation."""
    algorithms = choose_algorithms(algorithm, recipe.name)
    perturbations = choices("perturbation", perturbation, _PERTURBATION_NAMES)
    own = read_options(options, algorithms)
    given = {
        name: numbers(f"--{name.replace('_', '-')}", value) if name in _LISTED else [as_json(value)]
        for name, value in flags.items()
        if name in OF_SCHEDULE + OF_PERTURBATION and value is not None
    }
    if "steps" in given and "epochs" in given:
        raise InputError("Give --steps or --epochs, not both.")
    idle = given.keys() & OF_PERTURBATION
    if idle and perturbations == ["none"]:
        raise InputError(f"--{min(idle)} does nothing without a --perturbation, such as wfrm.")
    return [
        Method(label, algorithms[label], kind, recipe, given | own[label])
        for label, kind in product(algorithms, perturbations)
    ]
