"""Which charts a run's page shows, and their captions."""

from collections.abc import Iterator
from typing import Any

import matplotlib as mpl

from fsl_wfrm.report import charts
from fsl_wfrm.results.domains import DomainRun
from fsl_wfrm.results.run import Row, Run

_PROJECTIONS = {"pca": "PCA", "tsne": "t-SNE"}
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "svg.hashsalt": "fsl-wfrm",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}


def plots(
    run: Run, baseline: str | None, projection: str | None, interval: str
) -> list[tuple[str, bytes]]:
    if not run.summary():
        return []
    with mpl.rc_context(_STYLE):
        if isinstance(run, DomainRun):
            return list(_dg(run, projection or "pca", interval))
        baseline = baseline or next(iter(run.manifest.methods))
        return list(_fewshot(run, baseline, projection or "tsne", interval))


def _fewshot(
    run: Run, baseline: str, projection: str, interval: str
) -> Iterator[tuple[str, bytes]]:
    rows = run.summary(baseline, interval)
    yield "Intervals", charts.intervals(run, rows, "accuracy", "ci95", "Accuracy (%)")
    if gains := [row for row in rows if row["method"] != baseline and row["gain"] is not None]:
        label = f"Points over {baseline}, on the same episodes"
        yield "Paired gains", charts.intervals(run, gains, "gain", "gain_ci95", label)
    for setting, own in _by_setting(run, interval).items():
        names = list(dict.fromkeys(row["curve"] for row in own))
        yield f"Sensitivity to {setting}", charts.sensitivity(own, "curve", names)
    if len({shot for score in run.scores for shot in score.shots}) > 1:
        label = "Support images in the class"
        yield "Accuracy by shot", charts.curves(run, rows, charts.by_shot, label)
    if len({len(score.shots) for score in run.scores}) > 1:
        yield "Accuracy by way", charts.curves(run, rows, charts.by_way, "Classes in the episode")
    for dataset, methods in run.manifest.planned.items():
        firsts = (score for name in methods for score in run.scores_of(dataset, name)[:1])
        if panels := {score.method: score.features for score in firsts if score.features}:
            classes = next(iter(panels.values()))["classes"]
            caption = f"{_PROJECTIONS[projection]} of episode 0's query features: {dataset}"
            yield caption, charts.scatter(panels, classes, projection)


def _dg(run: DomainRun, projection: str, interval: str) -> Iterator[tuple[str, bytes]]:
    rows, label = run.summary(interval=interval), "Accuracy (%), with its 95% interval"
    yield "Targets", charts.intervals(run, rows, "accuracy", "ci95", label)
    for setting, own in _by_setting(run, interval).items():
        chart = charts.sensitivity(own, "method", [*run.manifest.methods])
        yield f"Sensitivity to {setting}: target solid, selection dashed", chart

    # The first seed stands for each row. A target's two classifiers share one training.
    firsts = [run.selected(row["dataset"], row["method"])[0] for row in rows]
    firsts = [trial for trial in firsts if not trial.method.endswith("@knn")]
    if trained := [trial for trial in firsts if trial.curves]:
        if run.manifest.settings["heterogeneous"]:
            trained = list({trial.method: trial for trial in trained}.values())
        caption = "Training, first seed: clean loss solid, perturbed dashed"
        yield caption, charts.training(run, trained)
    for target in dict.fromkeys(trial.dataset for trial in firsts):
        if drawn := [trial for trial in firsts if trial.dataset == target and trial.features]:
            panels = {trial.method.removesuffix("@svm"): trial.features or {} for trial in drawn}
            chart = charts.scatter(panels, run.manifest.datasets[target]["classes"], projection)
            yield f"{_PROJECTIONS[projection]} of the features of {target}", chart


def _by_setting(run: Run, interval: str) -> dict[str, list[Row]]:
    rows = run.sensitivity(interval)
    return {row["setting"]: [r for r in rows if r["setting"] == row["setting"]] for row in rows}
