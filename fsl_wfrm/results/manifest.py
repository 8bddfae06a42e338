"""run.json: everything that a run's scores depend on."""

import json
import platform
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from fsl_wfrm.errors import InputError, first_line, require_format
from fsl_wfrm.results.migrations import Json, upgraded
from fsl_wfrm.runtime.arguments import StrPath, as_json
from fsl_wfrm.runtime.atomic import replacing
from fsl_wfrm.settings import IMAGE_SIZE
from fsl_wfrm.version import __version__

FORMAT = "fsl-wfrm-run"
FORMAT_VERSION = 6
FILE_NAME = "run.json"
DG = "dg"
ALL_DOMAINS = "all"
"""Stands in a target's place for trainings that hold nothing out."""


@dataclass(frozen=True)
class Manifest:
    settings: Json
    """What every score in the run shares: the seed, sampling, weights, pixels and precision."""
    datasets: dict[str, Json]
    methods: dict[str, Json]
    planned: dict[str, dict[str, int]]
    """How many episodes or seeds were asked for, by dataset and then by method."""
    launches: list[Json]
    """For the record, never compared: when, where and with which versions the work ran."""

    @classmethod
    def of(cls, **content: Any) -> Self:
        """Through JSON, so that it compares equal to a stored copy."""
        return cls(**as_json(content))

    @property
    def is_dg(self) -> bool:
        return self.settings.get("mode") == DG

    @property
    def targets(self) -> list[str]:
        """Of a `dg` run: what it plans to score, except its own sources."""
        return [name for name in self.planned if self.datasets.get(name, {}).get("held_out", True)]

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / FILE_NAME
        if not path.is_file():
            problem = f"has no {FILE_NAME}" if folder.exists() else "does not exist"
            raise InputError(f"The run {folder} {problem}. Give an --out of `evaluate` or `dg`.")
        try:
            content = json.loads(path.read_bytes())
            if content["format"] != FORMAT:
                raise ValueError("it has another format")
            require_format(path, content.get("format_version"), FORMAT_VERSION)
            methods = {name: dict(entry) for name, entry in content["methods"].items()}
            if content["format_version"] < 6:
                methods = {name: upgraded(entry) for name, entry in methods.items()}
            manifest = cls(
                settings=dict(content["settings"]),
                datasets={name: dict(entry) for name, entry in content["datasets"].items()},
                methods=methods,
                planned={name: dict(entry) for name, entry in content["planned"].items()},
                launches=[dict(launch) for launch in content["launches"]],
            )
            manifest._require_whole()
            return manifest
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{path} is damaged or was not written by fsl-wfrm. Restore it, or use another "
                f"folder. ({type(error).__name__}: {first_line(error)})"
            ) from error

    def _require_whole(self) -> None:
        """Raise KeyError for anything that a reader counts on and would not find."""
        needs: list[tuple[Json, Iterable[str]]] = [(self.datasets, self.planned)]
        needs += [(self.methods, counts) for counts in self.planned.values()]
        if self.is_dg or "domains" in self.settings:
            needs += [(self.settings, ("mode", "domains", "heterogeneous"))]
            needs += [(entry, ("classes",)) for entry in self.datasets.values()]
            needs += [(entry, ("configurations", "lists")) for entry in self.methods.values()]
        if missing := [key for entry, keys in needs for key in keys if key not in entry]:
            raise KeyError(missing[0])
        if not all(type(n) is int for counts in self.planned.values() for n in counts.values()):
            raise TypeError("a planned count is not a whole number")

    def write(self, folder: Path) -> None:
        content = {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self)}
        with replacing(folder / FILE_NAME) as temporary:
            temporary.write_text(json.dumps(content, indent=2) + "\n")

    def differences(self, other: "Manifest") -> list[str]:
        """Why scores made under the two cannot be put together, if they cannot."""
        if self.is_dg != other.is_dg:
            return ["one is of few-shot episodes, and the other of domain generalisation"]
        found = list(differences("", self.settings, other.settings))
        if self.settings.get("image_size") != other.settings.get("image_size"):
            # The same backbone has other weights at another size, since its positions are resized.
            found = [own for own in found if not own.startswith("weights ")]
        for ours, theirs in ((self.datasets, other.datasets), (self.methods, other.methods)):
            for name in ours:
                if name in theirs:
                    found += differences(name, ours[name], theirs[name])
        return found

    def only(self, pairs: set[tuple[str, str]]) -> "Manifest":
        """The part that concerns these datasets and methods."""
        datasets, methods = ({pair[part] for pair in pairs} for part in (0, 1))
        return replace(
            self,
            datasets={name: entry for name, entry in self.datasets.items() if name in datasets},
            methods={name: entry for name, entry in self.methods.items() if name in methods},
            planned={
                dataset: {name: count for name, count in counts.items() if name in methods}
                for dataset, counts in self.planned.items()
                if dataset in datasets
            },
        )

    def merged(self, other: "Manifest") -> "Manifest":
        planned = {dataset: dict(counts) for dataset, counts in self.planned.items()}
        for dataset, counts in other.planned.items():
            known = planned.setdefault(dataset, {})
            known |= {name: max(count, known.get(name, 0)) for name, count in counts.items()}
        return Manifest(
            settings=self.settings,
            datasets=self.datasets | other.datasets,
            methods=self.methods | other.methods,
            planned=planned,
            launches=self.launches + other.launches,
        )


def stored_setting(folder: StrPath | None, name: str) -> Any:
    """One of the settings of the run in `folder`, if one is there."""
    if folder is None or not Path(folder, FILE_NAME).is_file():
        return None
    return Manifest.read(Path(folder)).settings.get(name)


def size_as_begun(stored: object) -> int | None:
    """With no --image-size, work that began at the usual size stays there."""
    return IMAGE_SIZE if stored == IMAGE_SIZE else None


def describe_launch(**facts: Any) -> Json:
    from importlib.metadata import version  # Slow to import.

    libraries = {name: version(name) for name in ("torch", "timm", "numpy", "pillow")}
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        **facts,
        "versions": {"fsl-wfrm": __version__, "python": platform.python_version(), **libraries},
    }


def differences(path: str, first: object, second: object) -> Iterator[str]:
    if isinstance(first, dict) and isinstance(second, dict):
        for key in first | second:
            yield from differences(f"{path} {key}".strip(), first.get(key), second.get(key))
    elif first != second:
        first, second = (v[:20] if isinstance(v, str) else v for v in (first, second))  # Hashes.
        yield f"{path} is {json.dumps(first)} in one and {json.dumps(second)} in the other"
