"""Turns the groups in `settings.py` into a command's flags."""

from collections.abc import Callable, Collection
from dataclasses import Field, fields
from inspect import Parameter, signature
from typing import Annotated, Any

from typer import Option

from fsl_wfrm.settings import Prompts

Command = Callable[..., None]

# A setting that Python may give in several forms is text on the command line.
_PARSED = (bool, bool | None, int, int | None, float, float | None)


def takes(*groups: type, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command a flag for each field of the groups. Their values arrive in its `**flags`."""

    def expand(command: Command) -> Command:
        declared = signature(command)
        own = [
            parameter.replace(kind=Parameter.KEYWORD_ONLY)
            for parameter in declared.parameters.values()
            if parameter.kind is not Parameter.VAR_KEYWORD
        ]
        shared = [_flag(field) for group in groups for field in fields(group)]
        parameters = own + [flag for flag in shared if flag.name not in without]
        parameters.sort(key=lambda parameter: parameter.name == "config")  # Last in the help.
        command.__signature__ = declared.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return expand


def option(group: type, name: str) -> Any:
    """One field's option, for a command that takes it without the rest of its group."""
    (field,) = (own for own in fields(group) if own.name == name)
    return Option(**field.metadata)


def _flag(field: Field[Any]) -> Parameter:
    kind = field.type if field.type in _PARSED else str | None
    if field.type == Prompts:  # A sentence may hold commas, so the flag is repeated.
        kind = list[str] | None
    annotation = Annotated[kind, Option(**field.metadata)]  # type: ignore[valid-type]
    return Parameter(
        field.name, Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation
    )
