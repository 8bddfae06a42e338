"""A few-shot run: its scores, and their summary."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import groupby, islice
from typing import Any

from fsl_wfrm.errors import InputError, require_choice
from fsl_wfrm.results.log import Score, once_each
from fsl_wfrm.results.manifest import Manifest
from fsl_wfrm.results.names import join_name, parse_name, stored_name
from fsl_wfrm.results.statistics import mean_and_ci95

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

    def scores_of(self, dataset: str, method: str) -> tuple[Score, ...]:
        return self._grouped.get((dataset, method), ())

    def accuracies(self, dataset: str, method: str) -> dict[int, float]:
        """Percent correct, by episode index."""
        return {score.index: score.accuracy for score in self.scores_of(dataset, method)}

    def gains(self, dataset: str, method: str, baseline: str) -> list[float]:
        """The differences on the episodes that both methods have."""
        own, base = self.accuracies(dataset, method), self.accuracies(dataset, baseline)
        return [own[index] - base[index] for index in own if index in base]

    def summary(self, baseline: str | None = None) -> list[Row]:
        """The rows of `fsl-wfrm report --format json`.

        With a `baseline`, gains are paired over the episodes that both methods have.
        """
        if baseline is not None:
            baseline = stored_name(baseline, self.manifest.methods)
            require_choice("baseline", baseline, self.manifest.methods)
        rows, interval = [], partial(mean_and_ci95, student=self.is_disjoint)
        for dataset, methods in self.manifest.planned.items():
            for method in methods:
                own = self.accuracies(dataset, method)
                if not own:
                    continue
                row: Row = {"dataset": dataset, "method": method, "episodes": len(own)}
                row["accuracy"], row["ci95"] = interval(list(own.values()))
                if baseline is not None:
                    gains = self.gains(dataset, method, baseline)
                    row["gain"], row["gain_ci95"] = interval(gains) if gains else (None, None)
                if self.manifest.datasets[dataset].get("partial"):
                    row["partial"] = True
                rows.append(row)
        return rows

    def sensitivity(self) -> list[Row]:
        """The rows of a sweep, with their `setting`, its `value`, and the `curve` they lie on."""
        curves: dict[tuple[str, str, str], list[Row]] = {}
        for row in self.summary():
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
