"""Sensitivity curves: the rows of a few-shot run whose names differ in one setting."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from fsl_wfrm.errors import InputError
from fsl_wfrm.results.names import SETTINGS, join_name, split_name

Row = dict[str, Any]


def sensitivity(rows: Sequence[Row]) -> list[Row]:
    """Those rows, with the `setting`, its `value`, and the rest of the name as their `curve`."""
    curves: dict[tuple[str, str, str], list[Row]] = {}
    for row in rows:
        with suppress(InputError):  # A stored name can be anything.
            base, settings = split_name(row["method"])
            for setting, value in settings.items():
                curve = join_name(base, {k: v for k, v in settings.items() if k != setting})
                point = row | {"setting": setting, "value": value, "curve": curve}
                curves.setdefault((setting, row["dataset"], curve), []).append(point)
    return [
        point
        for key in sorted(curves, key=lambda key: SETTINGS.index(key[0]))
        for point in sorted(curves[key], key=lambda point: point["value"])
        if len(curves[key]) > 1
    ]
