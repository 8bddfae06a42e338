"""--config FILE.toml: the file's values become the defaults, so flags override them."""

import difflib
import logging
import tomllib
from pathlib import Path
from typing import Any

import typer

from fsl_wfrm.errors import InputError

logger = logging.getLogger(__name__)


def apply_config(context: typer.Context, path: Path | None) -> Path | None:
    if path is None:
        return None
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the --config file {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error

    # One file may serve several commands, so a key need only be a flag of one of them.
    group: Any = context.find_root().command
    known = {flag for command in group.commands.values() for flag in _flags(command)}
    own, defaults = _flags(context.command), dict[str, str | list[str]]()
    repeatable = {parameter.name for parameter in context.command.params if parameter.multiple}
    for key, value in content.items():
        flag = key.replace("_", "-")
        if isinstance(value, dict):
            raise InputError(f"{path} has a [{key}] section. Put every setting at the top level.")
        if flag not in known:
            close = difflib.get_close_matches(flag.lower(), known, n=1)
            remedy = f'Did you mean "{close[0]}"?' if close else "Keys are the names of flags."
            raise InputError(f'{path} has an unknown setting, "{key}". {remedy}')
        if flag in own:
            if own[flag] in defaults:
                raise InputError(f'{path} sets "{flag}" twice. Keep one.')
            if isinstance(value, str) and value.startswith("~/"):
                value = Path(value).expanduser()
            # As text, so that a value is checked exactly as the flag's would be.
            items = list(map(str, value if isinstance(value, list) else [value]))
            defaults[own[flag]] = items if own[flag] in repeatable else ",".join(items)
        else:
            command = context.info_name
            logger.warning('"%s" in %s is ignored: `%s` has no --%s.', key, path, command, flag)
    context.default_map = defaults
    return path


def _flags(command: Any) -> dict[str, str]:
    """Parameter names, by flag without its dashes."""
    return {
        flag.removeprefix("--"): parameter.name
        for parameter in command.params
        for flag in parameter.opts
        if flag.startswith("--") and flag != "--config"
    }
