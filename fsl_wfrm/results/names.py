"""A method's name can carry settings, as in wfrm@lr=0.002@rho=5. A sweep's rows are named so."""

from collections.abc import Collection, Mapping

from fsl_wfrm.errors import InputError

SETTINGS = ("steps", "lr", "rho", "alpha")


def parse_name(name: str) -> tuple[str, dict[str, float]]:
    base, *items = map(str.strip, name.split("@"))
    settings = {}
    for setting, _, value in (item.partition("=") for item in items):
        try:
            if setting not in SETTINGS or setting in settings:
                raise ValueError(setting)
            settings[setting] = int(value) if setting == "steps" else float(value)
        except ValueError as error:
            raise InputError(
                f'Cannot read the method "{name}". After each @, give one of '
                f"{', '.join(SETTINGS)} and its number, as in wfrm@rho=5."
            ) from error
    return base, settings


split_name = parse_name


def join_name(base: str, settings: Mapping[str, float]) -> str:
    """The same settings always give the same name, however they were written."""
    values = ((key, repr(float(settings[key]) + 0)) for key in SETTINGS if key in settings)
    return base + "".join(f"@{key}={value.removesuffix('.0')}" for key, value in values)


def stored_name(name: str, known: Collection[str]) -> str:
    """`name` as a run would have stored it."""
    return name if name in known or "@" not in str(name) else join_name(*parse_name(name))
