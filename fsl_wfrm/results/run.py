"""A run's scores, and their summary."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fsl_wfrm.errors import InputError, require_choice
from fsl_wfrm.results.log import PATTERN, Score, read_scores
from fsl_wfrm.results.manifest import FILE_NAME, Manifest
from fsl_wfrm.results.statistics import mean_and_ci95

Row = dict[str, Any]


class Run:
    """Scores that were made under the same settings, each episode counted once."""

    def __init__(self, manifest: Manifest, scores: Iterable[Score]) -> None:
        self.manifest = manifest
        unique: dict[tuple[str, str, int], Score] = {}
        for score in scores:
            unique.setdefault(score.key, score)
        self.scores = tuple(unique[key] for key in sorted(unique))

    def accuracies(self, dataset: str, method: str) -> dict[int, float]:
        """Percent correct, by episode index."""
        return {s.index: s.accuracy for s in self.scores if s.key[:2] == (dataset, method)}

    def summary(self, baseline: str | None = None) -> list[Row]:
        """The rows of `fsl-wfrm report --format json`.

        With a `baseline`, gains are paired over the episodes that both methods have.
        """
        if baseline is not None:
            require_choice("baseline", baseline, self.manifest.methods)
        rows = []
        for dataset, methods in self.manifest.planned.items():
            base = {} if baseline is None else self.accuracies(dataset, baseline)
            for method in methods:
                own = self.accuracies(dataset, method)
                if not own:
                    continue
                row: Row = {"dataset": dataset, "method": method, "episodes": len(own)}
                row["accuracy"], row["ci95"] = mean_and_ci95(list(own.values()))
                if baseline is not None:
                    gains = [own[index] - base[index] for index in own if index in base]
                    row["gain"], row["gain_ci95"] = mean_and_ci95(gains) if gains else (None, None)
                if self.manifest.datasets[dataset].get("partial"):
                    row["partial"] = True
                rows.append(row)
        return rows

    def unfinished(self) -> list[str]:
        """A sentence for each dataset and method with fewer episodes than were asked for."""
        return [
            f"{method} on {dataset} has {done} of its {count} episodes."
            for dataset, methods in self.manifest.planned.items()
            for method, count in methods.items()
            if (done := len(self.accuracies(dataset, method))) < count
        ]

    def __repr__(self) -> str:
        names = f"datasets={list(self.manifest.datasets)}, methods={list(self.manifest.methods)}"
        return f"<Run {names}, {len(self.scores)} scores>"


def load_run(folder: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Run:
    """Read a run folder, or several that were made under the same settings."""
    manifest = Manifest.read(Path(folder))
    for path in map(Path, more):
        other = Manifest.read(path)
        if differences := manifest.differences(other):
            raise InputError(
                f"{path} cannot be merged with the runs before it: {'; '.join(differences)}. "
                "Report them separately."
            )
        manifest = manifest.merged(other)
    return Run(manifest, (s for path in (folder, *more) for s in read_scores(Path(path))))


def extend_run(folder: Path, manifest: Manifest) -> Run:
    """Start a run in `folder`, or add this work to the run that is there. Returns what is done."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --out a folder for the run.")
    if (folder / FILE_NAME).exists():
        existing = Manifest.read(folder)
        if differences := existing.differences(manifest):
            raise InputError(
                f"The run in {folder} was made differently from this one: "
                f"{'; '.join(differences)}. Use its settings, or another --out."
            )
        manifest = existing.merged(manifest)
    elif any(folder.glob(PATTERN)):
        raise InputError(f"{folder} has scores but no {FILE_NAME}. Restore it, or change --out.")
    run = Run(manifest, read_scores(folder))
    manifest.write(folder)
    return run
