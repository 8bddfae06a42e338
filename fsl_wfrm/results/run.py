"""A few-shot run: its scores, and their summary."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import groupby, islice
from operator import sub
from statistics import fmean
from typing import Any

from fsl_wfrm.errors import InputError, require_choice
from fsl_wfrm.results.log import Score, once_each
from fsl_wfrm.results.manifest import Manifest
from fsl_wfrm.results.names import join_name, parse_name, stored_name
from fsl_wfrm.results.statistics import INTERVALS, STUDENT, Mean, mean_of_means, sampling_floor

Row = dict[str, Any]


class Run:
    """Scores that were made under the same settings, each episode counted once."""

    def __init__(self, manifest: Manifest, scores: Iterable[Score]) -> None:
        self.manifest = manifest
        self.scores = once_each(scores)
        self._grouped = {
            pair: tuple(group) for pair, group in groupby(self.scores, lambda score: score.key[:2])
        }
        self.is_disjoint = bool(manifest.settings.get("disjoint"))
        self.is_all_way = manifest.settings.get("protocol") == "all-way"

    def scores_of(self, dataset: str, method: str) -> tuple[Score, ...]:
        return self._grouped.get((dataset, method), ())

    def accuracies(self, dataset: str, method: str) -> dict[int, float]:
        """Percent correct for one `dataset` and `method`, by episode index."""
        return {score.index: score.accuracy for score in self.scores_of(dataset, method)}

    def methods(self) -> list[str]:
        """Those that are planned, in order."""
        return list(dict.fromkeys(name for own in self.manifest.planned.values() for name in own))

    def baselines(self) -> list[str]:
        """What a baseline can be called."""
        return list(self.manifest.methods)

    def baseline_of(self, method: str, baseline: str) -> str:
        return baseline

    def gains(self, dataset: str, method: str, baseline: str) -> list[float]:
        """The differences on the episodes that both methods have."""
        return [a.accuracy - b.accuracy for a, b in self._pairs(dataset, method, baseline)]

    def summary(self, baseline: str | None = None, interval: str = STUDENT) -> list[Row]:
        """The rows of `fsl-wfrm report --format json`.

        Args:
            baseline: A method, over which gains are paired on the episodes that both have.
            interval: "student" or "meta-dataset".
        """
        require_choice("interval", interval, INTERVALS)
        if baseline is not None:
            baseline = stored_name(baseline, self.baselines())
            require_choice("baseline", baseline, self.baselines())
        rows = (
            self.row(dataset, [dataset], method, baseline, interval)
            for dataset, methods in self.manifest.planned.items()
            for method in methods
        )
        return [row for row in rows if row]

    def row(
        self, name: str, datasets: Sequence[str], method: str, baseline: str | None, interval: str
    ) -> Row:
        """The figures of the unweighted mean over `datasets`. Empty if the method lacks one."""
        groups = [self.scores_of(dataset, method) for dataset in datasets]
        if not all(groups):
            return {}
        row: Row = {"dataset": name, "method": method, "episodes": sum(map(len, groups))}
        samples = [[score.accuracy for score in own] for own in groups]
        floors = [self._floor([(score.correct, score) for score in own]) for own in groups]
        row["accuracy"], row["ci95"] = mean_of_means(samples, interval, floors)
        if baseline is not None:
            gain = self.gain(datasets, method, baseline, interval)
            row["gain"], row["gain_ci95"] = gain or (None, None)
        if any(self.manifest.datasets[dataset].get("partial") for dataset in datasets):
            row["partial"] = True
        return row

    def gain(
        self, datasets: Sequence[str], method: str, baseline: str, interval: str
    ) -> Mean | None:
        """The paired difference of two such means, if every dataset has a pair."""
        samples, floors = [], []
        for dataset in datasets:
            pairs = self._pairs(dataset, method, baseline)
            if not pairs:
                return None
            samples.append([a.accuracy - b.accuracy for a, b in pairs])
            differences = [(list(map(sub, a.correct, b.correct)), a) for a, b in pairs]
            floors.append(0 if method == baseline else self._floor(differences))
        return mean_of_means(samples, interval, floors)

    def _floor(self, episodes: Sequence[tuple[Sequence[int], Score]]) -> float:
        counted = [(counts, fmean(score.queries)) for counts, score in episodes]
        if self.is_all_way:  # They all have the same queries, so more of them tell no more.
            return fmean(sampling_floor([episode]) for episode in counted)
        return sampling_floor(counted)

    def _pairs(self, dataset: str, method: str, baseline: str) -> list[tuple[Score, Score]]:
        base = {score.index: score for score in self.scores_of(dataset, baseline)}
        return [(s, base[s.index]) for s in self.scores_of(dataset, method) if s.index in base]

    def sensitivity(self, interval: str = STUDENT) -> list[Row]:
        """A sweep's `summary` under this `interval`, with each `setting`, `value` and `curve`."""
        curves: dict[tuple[str, str, str], list[Row]] = {}
        for row in self.summary(interval=interval):
            with suppress(InputError):  # A stored name can be anything.
                base, settings = parse_name(row["method"])
                for setting, value in settings.items():
                    curve = join_name(base, {k: v for k, v in settings.items() if k != setting})
                    point = row | {"setting": setting, "value": value, "curve": curve}
                    curves.setdefault((setting, row["dataset"], curve), []).append(point)
        return [
            point
            for key in sorted(curves, key=lambda key: key[0])
            for point in sorted(
                curves[key], key=lambda p: (isinstance(p["value"], str), p["value"])
            )
            if len(curves[key]) > 1
        ]

    def unfinished(self) -> list[str]:
        """A sentence for each dataset and method with fewer episodes than were asked for."""
        sentences = []
        for dataset, methods in self.manifest.planned.items():
            for method, count in methods.items():
                done = self.accuracies(dataset, method)
                if missing := list(islice((str(i) for i in range(count) if i not in done), 9)):
                    listed = ", ".join(missing[:8]) + (" and more" if len(missing) > 8 else "")
                    sentences.append(
                        f"{method} on {dataset} has {sum(i < count for i in done)} of its {count} "
                        f"episodes, and lacks {listed}."
                    )
        return sentences

    def __repr__(self) -> str:
        names = f"datasets={list(self.manifest.datasets)}, methods={list(self.manifest.methods)}"
        return f"<{type(self).__name__} {names}>"
