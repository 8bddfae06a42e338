"""A run's summary as text."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence

from fsl_wfrm.errors import require_choice
from fsl_wfrm.results.run import Row, Run

FORMATS = ("table", "json", "csv", "markdown")


def render(run: Run, style: str = "table", baseline: str | None = None) -> str:
    require_choice("format", style, FORMATS)
    rows = run.summary(baseline)
    if style == "json":
        return json.dumps(rows, indent=2)
    if style == "csv":
        keys = ["dataset", "method", "episodes", "accuracy", "ci95"]
        keys += [key for key in ("gain", "gain_ci95", "partial") if any(key in r for r in rows)]
        body = (csv_line(row.get(key) for key in keys) for row in rows)
        return "\n".join([csv_line(keys), *body])

    header = ["Dataset", "Method", "Episodes", "Accuracy (%)"]
    if baseline is not None:
        header += [f"Gain over {baseline}", "Pairs"]
    lines = [header, *(_cells(run, row, baseline) for row in rows)]
    return markdown(lines, left=2) if style == "markdown" else aligned(lines, left=2)


def aligned(lines: Sequence[Sequence[str]], left: int) -> str:
    """Plain columns: the first `left` of text, the rest of numbers."""
    lines = [[printable(cell) for cell in line] for line in lines]
    return "\n".join("  ".join(line).rstrip() for line in _padded(lines, left))


def printable(text: str) -> str:
    """A name on one line, with no codes that a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def markdown(lines: Sequence[Sequence[str]], left: int) -> str:
    header, *body = _padded([[cell.replace("|", r"\|") for cell in line] for line in lines], left)
    rule = ["-" * (len(cell) - 1) + ("-" if i < left else ":") for i, cell in enumerate(header)]
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *body))


def csv_line(cells: Iterable[object]) -> str:
    """One row. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    cells = [f"'{cell}" if isinstance(cell, str) and _is_formula(cell) else cell for cell in cells]
    # Some spreadsheets also split at these, which would start a new cell inside a name.
    splits = any(mark in str(cell) for cell in cells for mark in ";\t")
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC if splits else csv.QUOTE_MINIMAL).writerow(
        cells
    )
    return buffer.getvalue().removesuffix("\r\n")


def _is_formula(text: str) -> bool:
    return text.lstrip().startswith(("=", "+", "-", "@"))


def _cells(run: Run, row: Row, baseline: str | None) -> list[str]:
    dataset, method = row["dataset"], row["method"]
    cells = [
        f"{dataset} (partial)" if row.get("partial") else dataset,
        method,
        str(row["episodes"]),
        _interval(f"{row['accuracy']:.2f}", row["ci95"]),
    ]
    if baseline is None:
        return cells
    if method == baseline or row["gain"] is None:
        return [*cells, "", ""]
    pairs = run.accuracies(dataset, method).keys() & run.accuracies(dataset, baseline).keys()
    return [*cells, _interval(f"{row['gain']:+.2f}", row["gain_ci95"]), str(len(pairs))]


def _interval(mean: str, half_width: float | None) -> str:
    return mean if half_width is None else f"{mean} ± {half_width:.2f}"


def _padded(lines: Sequence[Sequence[str]], left: int) -> list[list[str]]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return [
        [
            cell.ljust(widths[i]) if i < left else cell.rjust(widths[i])
            for i, cell in enumerate(line)
        ]
        for line in lines
    ]
