"""The one place that knows how runs before format 6 described a method.

They left out some fields of a part, and had others that have since gone. Both tables go by the
part's "type", or by its role in the method where users may subclass it.
"""

from typing import Any

Json = dict[str, Any]

_CRITIC = {"whole_batch": False, "quiet_start": False, "virtual_lr": 0.0}
_IMPLIED: dict[str, Json] = {
    "schedule": {"head_lr_ratio": 1.0, "optimiser": "adamw", "momentum": 0.9, "anneal": False},
    "views": {"flip": 0.0, "skip": 0.0},
    "RelativeWFRM": {"centred": False},
    "ProxyAnchor": {"unit_features": False},
    "DETA": {"divided_by_maximum": True},
    "FeatureCritic": _CRITIC,
    "FlattenedCritic": _CRITIC,
    "CrossGrad": {"normalised": False},
    "EISNet": {"grey": 0.0, "as_released": False},
}
"""The values that a missing field stood for."""
_RETIRED: dict[str, Json] = {
    "DETA": {"divided_by_maximum": False},
    "CrossGrad": {"normalised": True},
    "EISNet": {"as_released": True},
}
"""Today's only behaviour. A row with the other value keeps the field, so it cannot be extended."""


def upgraded(method: Json) -> Json:
    """A description from before format 6, as it is written today."""
    absent = {"views": None, "blend": None} if "head" in method else {}
    return _filled(_converted(method, _IMPLIED, _RETIRED), absent)


def as_hashed(method: Json) -> Json:
    """The reverse. Stamps and the names of checkpoints hash this form, so they never change."""
    return _converted(method, _RETIRED, _IMPLIED)


def _converted(
    entry: Json, added: dict[str, Json], dropped: dict[str, Json], role: str = ""
) -> Json:
    entry = {
        key: _converted(value, added, dropped, key) if isinstance(value, dict) else value
        for key, value in entry.items()
    }
    if "type" not in entry:
        return entry
    kind = role if role in _IMPLIED else entry["type"]
    fields = _filled(entry, added.get(kind, {})).items()
    return {
        key: value for key, value in fields if (key, value) not in dropped.get(kind, {}).items()
    }


def _filled(entry: Json, defaults: Json) -> Json:
    """New keys come last, since their order is hashed too."""
    return entry | {key: value for key, value in defaults.items() if key not in entry}
