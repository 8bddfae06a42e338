"""Each kind of chart, drawn as SVG."""

import io
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fsl_wfrm.report.fewshot import title
from fsl_wfrm.results.features import NAMED_CLASSES
from fsl_wfrm.results.log import Score, Trial
from fsl_wfrm.results.run import Row, Run

Points = Callable[[Score], Iterable[tuple[int, float]]]

WIDTH = 9.5
_COLUMNS = 4
_MARKERS = "osD^vP<>X*"


def by_shot(score: Score) -> Iterable[tuple[int, float]]:
    """Each class's shots, and the accuracy on its queries."""
    classes = zip(score.shots, score.correct, score.queries, strict=True)
    return ((shot, 100 * right / asked) for shot, right, asked in classes if asked)


def by_way(score: Score) -> Iterable[tuple[int, float]]:
    return [(len(score.shots), score.accuracy)]


def binned(points: Iterable[tuple[int, float]]) -> list[tuple[float, float]]:
    """Mean size and mean accuracy, in bins that double: 1, 2, 3 to 4, 5 to 8 and so on."""
    bins = defaultdict(list)
    for size, accuracy in points:
        bins[(size - 1).bit_length()].append((size, accuracy))
    return [
        (fmean(p[0] for p in bins[key]), fmean(p[1] for p in bins[key])) for key in sorted(bins)
    ]


def intervals(run: Run, rows: Sequence[Row], mean: str, half_width: str, label: str) -> bytes:
    datasets = list(dict.fromkeys(map(title, rows)))
    methods = list(dict.fromkeys(row["method"] for row in rows))
    height = 1.1 + len(datasets) * (0.2 + 0.11 * len(methods))
    figure = Figure((WIDTH, height), layout="constrained")
    axes = figure.subplots()
    for row in rows:
        shift = 0.8 * ((methods.index(row["method"]) + 0.5) / len(methods) - 0.5)
        colour, marker = look(run.manifest.methods, row["method"])
        position = datasets.index(title(row)) + shift
        axes.errorbar(row[mean], position, xerr=row[half_width], color=colour, fmt=marker, ms=4)
    for stripe in range(1, len(datasets), 2):
        axes.axhspan(stripe - 0.5, stripe + 0.5, color="0.95", zorder=0)
    if mean == "gain":
        axes.axvline(0, color="0.4", linewidth=0.8)
    else:
        low, high = axes.get_xlim()
        axes.set_xlim(max(low, -1), min(high, 101))
    axes.set_yticks(range(len(datasets)), datasets)
    axes.set(xlabel=label, ylim=(len(datasets) - 0.5, -0.5))
    return finish(figure, run.manifest.methods, methods)


def curves(run: Run, rows: Sequence[Row], points: Points, label: str) -> bytes:
    datasets = list(dict.fromkeys(map(title, rows)))
    figure, panels = panel_grid(datasets, height=2, margin=1)
    for row in rows:
        scores = run.scores_of(row["dataset"], row["method"])
        sizes, means = zip(*binned(p for score in scores for p in points(score)), strict=True)
        colour, marker = look(run.manifest.methods, row["method"])
        panels[title(row)].plot(sizes, means, color=colour, marker=marker, ms=3, linewidth=1)
    for panel in panels.values():
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:g}")
    figure.supxlabel(label)
    figure.supylabel("Accuracy (%)")
    return finish(figure, run.manifest.methods, (row["method"] for row in rows))


def sensitivity(rows: Sequence[Row], curve: str, names: Sequence[str]) -> bytes:
    """Accuracy against one setting, whose values are evenly spaced. `curve` is a row's line."""
    values = sorted({row["value"] for row in rows}, key=lambda v: (isinstance(v, str), v))
    figure, panels = panel_grid(list(dict.fromkeys(map(title, rows))), height=2.2, margin=1)
    for dataset, name in dict.fromkeys((title(row), row[curve]) for row in rows):
        own = [row for row in rows if (title(row), row[curve]) == (dataset, name)]
        places, (colour, marker) = [values.index(row["value"]) for row in own], look(names, name)
        means, errors = [row["accuracy"] for row in own], [row["ci95"] or 0 for row in own]
        panels[dataset].errorbar(places, means, errors, color=colour, marker=marker, ms=3, lw=1)
        if "criterion" in own[0]:
            panels[dataset].plot(places, [r["criterion"] for r in own], "--", color=colour, lw=1)
        labels = [f"{value:g}" if isinstance(value, float) else str(value) for value in values]
        panels[dataset].set_xticks(range(len(values)), labels, rotation=45)
    figure.supxlabel(rows[0]["setting"])
    figure.supylabel("Accuracy (%)")
    return finish(figure, names, (row[curve] for row in rows))


def training(run: Run, trials: Sequence[Trial]) -> bytes:
    targets = list(dict.fromkeys(trial.dataset for trial in trials))
    figure = Figure((WIDTH, 0.8 + 2 * len(targets)), layout="constrained")
    grid = figure.subplots(len(targets), 3, squeeze=False)
    headings = "Loss", "Classifier's weight norm", "Source validation (%)"
    for panel, heading in zip(grid[0], headings, strict=True):
        panel.set_title(heading)
    for trial in trials:
        curves, (colour, marker) = trial.curves or {}, look(run.manifest.methods, trial.method)
        loss, norm, validation = grid[targets.index(trial.dataset)]
        style: dict[str, Any] = {"color": colour, "linewidth": 1}
        loss.plot(curves["step"], curves["clean_loss"], **style)
        if curves["perturbed_loss"]:
            loss.plot(curves["step"], curves["perturbed_loss"], "--", **style)
        norm.plot(curves["step"], curves["weight_norm"], **style)
        points = curves["validation_step"], curves["validation"]
        validation.plot(*points, marker=marker, ms=3, **style)
        if not run.manifest.settings["heterogeneous"]:
            loss.set_ylabel(f"Without {trial.dataset}")
    figure.supxlabel("Step")
    return finish(figure, run.manifest.methods, (trial.method for trial in trials))


def scatter(
    features: Mapping[str, Mapping[str, Any]], classes: Sequence[str], projection: str
) -> bytes:
    """A panel for each method's features, coloured by class."""
    palette = mpl.colormaps["tab10" if len(classes) <= NAMED_CLASSES else "turbo"]
    colours = palette(np.arange(len(classes)) / max(NAMED_CLASSES, len(classes)) + 0.001)
    figure, panels = panel_grid(list(features), 2.8)
    for name, own in features.items():
        points, size = project(own["components"], projection), 2000 / len(own["labels"])
        panels[name].scatter(
            points[:, 0],
            points[:, 1],
            s=min(16, max(5, size)),
            c=colours[own["labels"]],
            linewidths=0,
        )
        panels[name].set(xticks=[], yticks=[], box_aspect=1, frame_on=False)
    if len(classes) <= NAMED_CLASSES:
        handles = [Line2D([], [], color=c, marker="o", linestyle="", ms=4) for c in colours]
        columns = max(1, 130 // (6 + max(map(len, classes))))
        figure.legend(handles, classes, loc="outside lower center", ncols=columns, frameon=False)
    return as_svg(figure)


def reliability(bins: np.ndarray) -> bytes:
    """From each bin's count of images, their summed confidence, and how many were right."""
    counts, confidences, hits = bins[bins[:, 0] > 0].T
    across, up = confidences / counts, hits / counts
    figure = Figure((3.6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="0.6", linewidth=0.8)
    axes.scatter(across, up, s=15 + 250 * counts / counts.sum(), clip_on=False)
    for x, y, count in zip(across, up, counts, strict=True):
        axes.annotate(
            f"{count:.0f}", (x, y), (0, 9), textcoords="offset points", ha="center", size=8
        )
    axes.set(xlabel="Confidence", ylabel="Accuracy", xlim=(0, 1), ylim=(0, 1))
    axes.spines[["top", "right"]].set_visible(False)
    return as_svg(figure)


def project(components: Sequence[Sequence[float]], projection: str) -> np.ndarray:
    """[images, 2], from principal components."""
    points = np.pad(np.array(components), ((0, 0), (0, 1)))  # One image has just one component.
    if projection == "pca" or len(points) < 5 or not points.any():
        return points[:, :2]
    from sklearn.manifold import TSNE  # Slow to import.

    return np.asarray(
        TSNE(perplexity=min(30, len(points) / 4), random_state=0).fit_transform(points)
    )


def panel_grid(
    titles: Sequence[str], height: float, margin: float = 0.6
) -> tuple[Figure, dict[str, Axes]]:
    columns = min(_COLUMNS, len(titles))
    rows = math.ceil(len(titles) / columns)
    figure = Figure((WIDTH, margin + height * rows), layout="constrained")
    return figure, {
        name: figure.add_subplot(rows, columns, index + 1, title=name)
        for index, name in enumerate(titles)
    }


def look(names: Iterable[str], name: str) -> tuple[str, str]:
    """The same colour and marker in every plot. Each round of ten colours gets other markers."""
    position = list(names).index(name)
    return f"C{position}", _MARKERS[(position + position // 10) % len(_MARKERS)]


def finish(figure: Figure, names: Collection[str], drawn: Iterable[str]) -> bytes:
    """With a legend of those `names` that were `drawn`."""
    looks = {name: look(names, name) for name in drawn}
    handles = [Line2D([], [], color=c, marker=marker, ms=4) for c, marker in looks.values()]
    columns = max(1, min(6, 130 // (8 + max(map(len, looks)))))
    figure.legend(handles, list(looks), loc="outside upper center", ncols=columns, frameon=False)
    return as_svg(figure)


def as_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
