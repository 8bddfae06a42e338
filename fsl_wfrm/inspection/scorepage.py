"""A scorecard as one self-contained page."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

from matplotlib.figure import Figure

from fsl_wfrm.inspection.gallery import Gallery, card, data_url, write_page
from fsl_wfrm.model.scorecard import BINS, Scorecard
from fsl_wfrm.report.charts import as_svg
from fsl_wfrm.report.page import html_table

_WIDEST_MATRIX = 100


def write_scores(
    path: Path, title: str, scores: Scorecard, mistakes: Gallery, truths: Sequence[int]
) -> None:
    """`truths` are by each prediction's position."""
    classes, worst = scores.model.classes, mistakes.predictions()
    cards = [card(row, classes, 2, f"True class: {classes[truths[row.position]]}") for row in worst]
    shown = f"The {len(worst)} worst of {mistakes.seen:,}" if mistakes.is_cut else "Worst first"
    is_wide = len(classes) > _WIDEST_MATRIX
    write_page(
        path,
        title,
        *(f"<p>{escape(line)}</p>" for line in scores.headline()),
        *(f'<p class="note">{escape(line)}</p>' for line in scores.warnings()),
        '<div class="panels">',
        html_table(scores.by_class()),
        '<section><h2>Reliability</h2><img class="chart" alt="Accuracy against confidence" '
        f'src="{data_url("svg+xml", _reliability(scores))}"><p>Points below the line are '
        "overconfident. Each has its count of images.</p></section>",
        html_table(scores.confusions()) if is_wide else _matrix(scores),
        "</div>\n<h2>Mistakes</h2>",
        f"<p>{shown}, by the true class's probability.</p>" if worst else "<p>There are none.</p>",
        "<main>",
        *cards,
        "</main>",
    )


def _matrix(scores: Scorecard) -> str:
    names, rows = [escape(str(name)) for name in scores.model.classes], []
    for truth, counts in enumerate(scores.confusion):
        cells = "".join(
            f'<td class="{"right" if guess == truth else "wrong"}" '
            f'style="--p:{0.1 + 0.6 * count / counts.sum():.2f}">{count}</td>'
            if count
            else "<td></td>"
            for guess, count in enumerate(counts)
        )
        rows.append(f"<tr><th>{names[truth]}</th>{cells}</tr>")
    header = "".join(f"<th><span>{name}</span></th>" for name in names)
    return (
        f'<section><h2>Confusion</h2><table class="matrix"><thead><tr><th></th>{header}</tr>'
        f"</thead><tbody>{''.join(rows)}</tbody></table><p>Rows are true classes, and columns "
        "what they were taken for.</p></section>"
    )


def _reliability(scores: Scorecard) -> bytes:
    counts, confidences, hits = (bins := scores.bins())[bins[:, 0] > 0].T
    across, up = confidences / counts, hits / counts
    figure = Figure((3.6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="0.6", linewidth=0.8)
    axes.scatter(across, up, s=15 + 250 * counts / counts.sum(), clip_on=False)
    for x, y, count in zip(across, up, counts, strict=True):
        axes.annotate(
            f"{count:.0f}", (x, y), (0, 9), textcoords="offset points", ha="center", size=8
        )
    ticks = [edge / BINS for edge in range(0, BINS + 1, 2)]
    axes.set(xlabel="Confidence", ylabel="Accuracy", xticks=ticks, yticks=ticks)
    axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.spines[["top", "right"]].set_visible(False)
    return as_svg(figure)
