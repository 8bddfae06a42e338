"""A domain-generalisation run: its trials, and the one that is selected for each seed."""

import math
import re
from collections.abc import Container, Iterable, Sequence
from itertools import groupby
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from fsl_wfrm.results.log import Trial, once_each
from fsl_wfrm.results.manifest import Manifest
from fsl_wfrm.results.run import Row, Run
from fsl_wfrm.results.statistics import STUDENT, Mean, mean_and_ci95, rule_of_three


def row_name(method: str, suffix: str) -> str:
    """A suffix names a selection rule other than the usual one, or a target's classifier."""
    return f"{method}@{suffix}" if suffix else method


def model_path(trial: Trial, seed: int, heterogeneous: bool) -> Path:
    """Where in the run's folder the selected configuration's model is."""
    # A store's name can hold what a folder's cannot.
    target = re.sub(r'^\.|[\x00-\x1f%/\\:*?"<>|]', lambda c: f"%{ord(c[0]):02X}", trial.dataset)
    if heterogeneous:  # One extractor serves every target and classifier.
        return Path("models", trial.method.partition("@")[0], f"seed{seed}.safetensors")
    return Path("models", target, trial.method, f"seed{seed}.safetensors")


class DomainRun(Run):
    """Its log holds trials, and no episodes. A seed counts once all its configurations are done."""

    def __init__(self, manifest: Manifest, trials: Iterable[Trial]) -> None:
        super().__init__(manifest, ())
        self.trials = once_each(trials)
        self._finished: dict[tuple[str, str], list[list[Trial]]] = {}
        for (target, method, _), group in groupby(self.trials, lambda trial: trial.key[:3]):
            if len(own := list(group)) == manifest.methods.get(method, {}).get("configurations"):
                self._finished.setdefault((target, method), []).append(own)

    def selected(self, dataset: str, method: str, **values: Any) -> list[Trial]:
        """Each finished seed's best trial, among those with these `values`."""
        seeds = (
            [t for t in trials if t.criterion is not None and values.items() <= t.values.items()]
            for trials in self._finished.get((dataset, method), ())
        )
        return [max(trials, key=lambda trial: trial.merit) for trials in seeds if trials]

    def accuracies(self, dataset: str, method: str) -> dict[int, float]:
        """The selected trials' percent correct on the target, by the seed's index."""
        return {trial.index: trial.accuracy or 0.0 for trial in self.selected(dataset, method)}

    def baselines(self) -> list[str]:
        bare = [name.partition("@")[0] for name in self.manifest.methods]
        return list(dict.fromkeys([*bare, *self.manifest.methods]))

    def baseline_of(self, method: str, baseline: str) -> str:
        """`baseline`, under the same rule or classifier as `method` unless it names its own."""
        alike = row_name(baseline, method.partition("@")[2])
        return alike if alike in self.manifest.methods else baseline

    def sensitivity(self, interval: str = STUDENT) -> list[Row]:
        """For each listed value, the accuracy when selection is left to choose the rest."""
        return [
            {"dataset": dataset, "method": method, "setting": setting, "value": value}
            | _figures([trial.accuracy or 0 for trial in trials], trials, interval)
            | {"criterion": fmean(trial.criterion or 0 for trial in trials)}
            for dataset, methods in self.manifest.planned.items()
            for method in methods
            for setting, values in self.manifest.methods[method]["lists"].items()
            for value in values
            if (trials := self.selected(dataset, method, **{setting: value}))
        ]

    def is_finished(self) -> bool:
        """Whether every planned training has ended, even if it diverged."""
        done = {trials[0].key[:3] for seeds in self._finished.values() for trials in seeds}
        return all(
            (target, method, seed) in done
            for target, methods in self.manifest.planned.items()
            for method, count in methods.items()
            for seed in range(count)
        )

    def unfinished(self) -> list[str]:
        sentences = []
        for dataset, methods in self.manifest.planned.items():
            for method, count in methods.items():
                done = len(self._finished.get((dataset, method), ()))
                if done < count:
                    sentences.append(f"{method} on {dataset} has {done} of its {count} seeds.")
                if failed := done - len(self.accuracies(dataset, method)):
                    sentences.append(
                        f"{method} on {dataset} diverged in all trainings of {failed} seed(s)."
                    )
        return sentences

    def by_seed(self, targets: Sequence[str], method: str) -> dict[int, dict[str, float]]:
        """Each target's accuracy, for the seeds that have them all."""
        own = {target: self.accuracies(target, method) for target in targets}
        seeds = sorted(set.intersection(*map(set, own.values())))
        return {seed: {target: own[target][seed] for target in targets} for seed in seeds}

    def row(
        self, name: str, datasets: Sequence[str], method: str, baseline: str | None, interval: str
    ) -> Row:
        """The figures of each seed's mean over the targets. Empty if no seed has them all."""
        means = self._means(datasets, method)
        if not means:
            return {}
        trials = self._trials(datasets, method, means)
        row = {"dataset": name, "method": method} | _figures([*means.values()], trials, interval)
        if baseline is not None:
            paired = self._paired(datasets, method, self.baseline_of(method, baseline), interval)
            row["gain"], row["gain_ci95"] = paired.get("accuracy"), paired.get("ci95")
            row["gain_standard_error"] = paired.get("standard_error")
        trained = [trial.criterion or 0 for trial in trials if trial.step]
        row["criterion"] = fmean(trained) if trained else None
        copies = [max(t.copies for t in trials if t.dataset == target) for target in datasets]
        if any(copies):
            row["copies"] = sum(copies)
        return row

    def gain(
        self, datasets: Sequence[str], method: str, baseline: str, interval: str
    ) -> Mean | None:
        paired = self._paired(datasets, method, baseline, interval)
        return (paired["accuracy"], paired["ci95"]) if paired else None

    def _paired(self, targets: Sequence[str], method: str, baseline: str, interval: str) -> Row:
        own, base = self._means(targets, method), self._means(targets, baseline)
        gains = {seed: own[seed] - base[seed] for seed in own if seed in base}
        trials = [] if method == baseline else self._trials(targets, method, gains)
        return _figures([*gains.values()], trials, interval) if gains else {}

    def _means(self, targets: Sequence[str], method: str) -> dict[int, float]:
        return {seed: fmean(own.values()) for seed, own in self.by_seed(targets, method).items()}

    def _trials(self, targets: Sequence[str], method: str, seeds: Container[int]) -> list[Trial]:
        return [t for target in targets for t in self.selected(target, method) if t.index in seeds]


def _figures(values: Sequence[float], trials: Sequence[Trial], interval: str) -> Row:
    """With DomainBed's standard error, which has the population's σ.

    Every seed is scored on the same images, so their sampling adds nothing to the spread. But seeds
    that agree on the few images of these `trials` could still differ on rarer ones.
    """
    floor = rule_of_three(sum(trial.total for trial in trials)) if trials else 0
    mean, half_width = mean_and_ci95(values, interval, floor)
    error = pstdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return {"episodes": len(values), "accuracy": mean, "ci95": half_width, "standard_error": error}
