"""A method's name can carry settings, as in wfrm@lr=0.002@rho=5. A sweep's rows are named so."""

import json
import re
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

from fsl_wfrm.errors import InputError

SETTINGS = ("steps", "lr", "rho", "alpha")
FIELD = re.compile(r"(?!schedule\.(steps|lr)$|perturbation\.(rho|alpha)$)[a-z]+\.\w+")
"""Any other setting is named by its part and its field, as in lora@adapter.rank=8."""


def parse_name(name: str) -> tuple[str, dict[str, Any]]:
    base, *items = map(str.strip, name.split("@"))
    settings = {}
    for setting, _, value in (item.partition("=") for item in items):
        try:
            if setting in settings or not (setting in SETTINGS or FIELD.fullmatch(setting)):
                raise ValueError(setting)
            settings[setting] = _read(setting, value)
        except ValueError as error:
            raise InputError(
                f'Cannot read the method "{name}". After each @, give one of '
                f"{', '.join(SETTINGS)} and its number, as in wfrm@rho=5, or a part's field, as in "
                "lora@adapter.rank=8."
            ) from error
    return base, settings


def join_name(base: str, settings: Mapping[str, Any]) -> str:
    """The same settings always give the same name, however they were written."""
    keys = [key for key in SETTINGS if key in settings] + sorted(settings.keys() - set(SETTINGS))
    return base + "".join(f"@{key}={_written(settings[key])}" for key in keys)


def stored_name(name: str, known: Collection[str]) -> str:
    """`name` as a run would have stored it."""
    return name if name in known or "@" not in str(name) else join_name(*parse_name(name))


def _read(setting: str, text: str) -> Any:
    if setting in SETTINGS:
        return int(text) if setting == "steps" else float(text)
    try:
        value = json.loads(text)
    except ValueError:
        return text
    return value if isinstance(value, Real) else text  # True and False are Real too.


def _written(value: Any) -> str:
    if isinstance(value, bool):
        return json.dumps(value)
    return value if isinstance(value, str) else repr(float(value) + 0).removesuffix(".0")
