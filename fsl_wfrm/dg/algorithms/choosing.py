"""Which algorithms a user asked for, and their options, given as text or as Python values."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

from fsl_wfrm.dg.algorithms import ALGORITHMS
from fsl_wfrm.dg.algorithms.base import Algorithm
from fsl_wfrm.dg.network.schedule import Schedule
from fsl_wfrm.errors import InputError, require_between, require_choice, require_integer
from fsl_wfrm.runtime.arguments import as_json, as_list, names, numbers

Algorithms = str | Iterable[str] | Mapping[str, str | Algorithm]
Options = str | Mapping[str, Any]

OF_SCHEDULE = tuple(field.name for field in fields(Schedule))
OF_PERTURBATION = ("rho", "alpha", "clamp")


def choose_algorithms(wanted: Algorithms, recipe: str) -> dict[str, Algorithm]:
    """By the name of their rows. Those that are given by name get the recipe's options."""
    if not (isinstance(wanted, Mapping) and wanted):
        if not all(isinstance(name, str) for name in as_list(wanted)):
            raise InputError('Give your own algorithms names, as in algorithm={"mine": Mine()}.')
        wanted = {name: name for name in names("--algorithm", wanted)}
    chosen = {}
    for label, algorithm in wanted.items():
        if isinstance(algorithm, str):
            require_choice("algorithm", algorithm, ALGORITHMS)
            usual = ALGORITHMS[algorithm]
            algorithm = replace(usual, **usual.recipe_options.get(recipe, {}))
        chosen[label] = _checked(label, algorithm)
    return chosen


def read_options(
    options: Options, algorithms: Mapping[str, Algorithm]
) -> dict[str, dict[str, list[Any]]]:
    """For each algorithm, the values of its options, from a mapping or from "a=1,b=2,sam.b=3".

    An option goes to every algorithm that has it, except those for which it is also given by name.
    """
    given: dict[str, list[Any]] = {}
    if isinstance(options, str):
        for item in as_list(options):
            key, equals, value = map(str.strip, item.partition("="))
            if not equals:
                raise InputError(
                    f'--options takes name=value, not "{item}". For a list, repeat the name.'
                )
            label, dot, name = key.rpartition(".")
            given.setdefault(label + dot + name.replace("-", "_"), []).append(value)
    else:
        given = {str(key): as_list(value) or [""] for key, value in options.items()}
    known = {label: [f.name for f in fields(own)] for label, own in algorithms.items()}
    read: dict[str, dict[str, list[Any]]] = {label: {} for label in algorithms}
    for key in sorted(given, key=lambda key: "." in key):
        only, _, name = key.rpartition(".")
        owners = [own for own in known if name in known[own] and only in ("", own)]
        if not owners:
            every = ", ".join(f"{label}.{option}" for label in known for option in known[label])
            remedy = f"Choose from: {every}." if every else "They have no options."
            raise InputError(f'None of these algorithms has the option "{key}". {remedy}')
        for label in owners:
            values = {_option(algorithms[label], name, value) for value in given[key]}
            read[label][option_key(label, name)] = sorted(values)
    return read


def option_key(label: str, option: str) -> str:
    """What lists and trials call an algorithm's option, which may be named like a flag."""
    return f"{label}.{option}" if option in OF_SCHEDULE + OF_PERTURBATION else option


def _checked(label: object, algorithm: object) -> Algorithm:
    if not isinstance(label, str) or not re.fullmatch(r"\w[\w -]{0,79}", label):
        raise InputError(
            f"An algorithm's name, which also names a folder, cannot be {label!r}. Use up to 80 "
            "letters, digits, spaces, _ and -."
        )
    if not isinstance(algorithm, Algorithm):
        raise InputError(
            f'The algorithm "{label}" must be a name or an instance of parts.Algorithm, not '
            f"{algorithm!r}."
        )
    try:
        as_json(algorithm.describe())
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f'The fields of the algorithm "{label}" are stored with the run, so they must be '
            "numbers or text. Make modules in its `start`."
        ) from error
    return algorithm


def _option(algorithm: Algorithm, name: str, value: Any) -> Any:
    kind, flag = type(getattr(algorithm, name)), f"The option {name}"
    # A field declared as a float may have been given a whole number.
    if any(field.name == name and field.type in (float, "float") for field in fields(algorithm)):
        kind = float
    if kind is str:
        return str(value)
    if kind is bool:
        if str(value).lower() not in ("true", "false"):
            raise InputError(f'{flag} must be true or false, not "{value}".')
        return str(value).lower() == "true"
    (number,) = numbers(flag, value)
    if kind is int:
        require_integer(flag, int(number) if number.is_integer() else number, 0)
        return int(number)
    if name in algorithm.shares:
        require_between(flag, number, 0, 1)
    return number
