"""Runs that differ in way, shot or backbone, and what tells each from the others."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType

from fsl_wfrm.errors import InputError
from fsl_wfrm.results import load_run
from fsl_wfrm.results.manifest import Manifest
from fsl_wfrm.results.migrations import Json
from fsl_wfrm.results.run import Row, Run

_SAMPLING = ("protocol", "way", "shot", "query")
_BACKBONE = ("weights", "mean", "std", "image_size")


@dataclass
class Block:
    """One run's part of a report. A label is empty where all the runs would have the same."""

    run: Run
    sampling: str
    backbone: str
    fields: Row
    """What tells its rows from the other runs', for programs."""
    baseline: str | None = None
    rows: list[Row] = field(default_factory=list)

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.sampling, self.backbone]))

    def titled(self, title: str) -> str:
        return f"{title} ({self.name})" if self.name else title

    def unfinished(self) -> list[str]:
        return [f"{self.name}: {own}" if self.name else own for own in self.run.unfinished()]

    def devices(self) -> list[str]:
        launches = self.run.manifest.launches or [{}]
        return [launch.get("device", "an unknown device") for launch in launches]

    def datasets(self, kind: ModuleType, row: Row) -> list[str]:
        """Those that the row is of: its own, or all that its mean is over."""
        is_own = row["dataset"] in self.run.manifest.planned and "rank" not in row
        return [row["dataset"]] if is_own else list(kind.datasets_of(self.run, row["dataset"]))


def load_side_by_side(folders: Sequence[Path]) -> list[Run]:
    """A run for each sampling and backbone. Folders that agree in those too are merged."""
    groups: dict[tuple[str, str], list[Path]] = {}
    shared: Manifest | None = None
    for folder in folders:
        manifest = Manifest.read(folder)
        settings = manifest.settings
        groups.setdefault((_key(settings, _SAMPLING), _key(settings, _BACKBONE)), []).append(folder)
        # A method may be tuned for each setting, so only the rest and the data must agree.
        rest = {key: value for key, value in settings.items() if key not in _SAMPLING + _BACKBONE}
        own = replace(manifest, settings=rest, methods={})
        if shared and (differences := shared.differences(own)):
            raise InputError(
                f"{folder} cannot be merged with the runs before it: {'; '.join(differences)}. "
                "Report them separately. Runs may differ in their way, shot, queries, backbone "
                "and image size."
            )
        shared = shared.merged(own) if shared else own
    return [load_run(*group) for group in groups.values()]


def blocks_of(runs: Sequence[Run]) -> list[Block]:
    all_settings = [run.manifest.settings for run in runs]

    def differ(*keys: str) -> bool:
        return len({_key(settings, keys) for settings in all_settings}) > 1

    names: dict[str, str] = {}
    blocks = []
    for run, settings in zip(runs, all_settings, strict=True):
        name = backbone_of(run.manifest, with_size=differ("image_size"))
        if name in names.values():  # Other weights, under the same name.
            name += f" ({len(names) + 1})"
        name = names.setdefault(_key(settings, _BACKBONE), name)
        sampling = sampling_of(settings, with_queries=differ("query")) if differ(*_SAMPLING) else ""
        fields = {key: settings[key] for key in (*_SAMPLING, "image_size") if key in settings}
        fields = fields | {"backbone": name} if len(runs) > 1 else {}
        blocks.append(Block(run, sampling, name if differ(*_BACKBONE) else "", fields))
    return blocks


def sampling_of(settings: Json, *, with_queries: bool = False) -> str:
    """Such as "5-way 1-shot"."""
    keys = ("way", "shot", "query") if with_queries else ("way", "shot")
    words = [f"{settings[key]}-{key}" for key in keys if settings.get(key)]
    protocol = settings.get("protocol", "standard")
    if protocol != "standard":
        return " ".join([protocol, *words])
    return " ".join(words) or "varying-way varying-shot"


def backbone_of(manifest: Manifest, *, with_size: bool) -> str:
    given = manifest.launches[-1].get("backbone") if manifest.launches else None
    name, size = Path(given or "an unnamed backbone").name, manifest.settings.get("image_size")
    return f"{name} at {size} pixels" if with_size and size else name


def _key(settings: Json, keys: Sequence[str]) -> str:
    return repr([settings.get(key) for key in keys])
