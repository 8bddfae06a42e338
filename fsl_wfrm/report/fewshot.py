"""The rows, tables and notes of a few-shot run's report. dg.py has the same functions."""

from collections.abc import Sequence

from fsl_wfrm.report.overall import OVERALL, overall_published_rows, overall_rows
from fsl_wfrm.report.published import (
    NOTES,
    ON_THE_PAPERS_BACKBONE,
    PUBLISHED,
    comparable_datasets,
    departures,
    published_rows,
)
from fsl_wfrm.report.tables import Table, crossed, figure
from fsl_wfrm.results.run import Row, Run
from fsl_wfrm.results.statistics import META_DATASET

COMPARABLE = "overall, published datasets"
LOWER_BOUNDS = "Times marked > leave out any images that an earlier method or episode had encoded."


def records(run: Run, baseline: str | None, overall: bool, interval: str) -> list[Row]:
    """Then the means over all datasets, and over those with published figures if they are fewer."""
    rows = run.summary(baseline, interval)
    everything, comparable = datasets_of(run, OVERALL), datasets_of(run, COMPARABLE)
    if overall and everything:
        rows += overall_rows(run, everything, baseline, interval)
    if overall and 1 < len(comparable) < len(everything):
        rows += overall_rows(run, comparable, baseline, interval, COMPARABLE)
    return rows


def datasets_of(run: Run, total: str) -> list[str]:
    """Those that a row of that name is the mean over."""
    if total == COMPARABLE:
        return comparable_datasets(run)
    scored = {score.dataset for score in run.scores}
    return [name for name in run.manifest.planned if name in scored]


def long_tables(run: Run, rows: Sequence[Row], baseline: str | None, interval: str) -> list[Table]:
    """A row for each dataset and method."""
    columns = [
        ["Dataset", *map(title, rows)],
        ["Method", *(row["method"] for row in rows)],
        ["Episodes", *(str(row["episodes"]) for row in rows)],
        ["Accuracy (%)", *(figure(row["accuracy"], row["ci95"]) for row in rows)],
    ]
    if baseline is not None:
        columns.append([f"Gain over {baseline}", *(gain(run, row, baseline) for row in rows)])
        columns.append(["Pairs", *(_pairs(run, row, baseline) for row in rows)])
    optional = [
        ["Average rank", *(figure(row.get("rank")) for row in rows)],
        ["Seconds", *(seconds(run, row) for row in rows)],
    ]
    columns += [column for column in optional if any(column[1:])]
    lines = [list(line) for line in zip(*columns, strict=True)]
    sentences = notes(run, rows, interval)
    if any(">" in seconds(run, row) for row in rows):
        sentences.append(LOWER_BOUNDS)
    return [Table("", lines, 2, " ".join(sentences))]


def further_tables(run: Run, interval: str) -> list[Table]:
    return []


def notes(run: Run, rows: Sequence[Row], interval: str) -> list[str]:
    sentences, setting = [], run.manifest.settings.get
    if any(row["ci95"] is not None for row in rows):
        sentences.append(interval_note(interval, "episodes"))
    if run.is_all_way:
        sentences.append(f"Every episode scores the whole {setting('split')} split.")
    if run.is_disjoint:
        sentences.append("Episodes share no image.")
        if not ((setting("way") and setting("shot")) or setting("protocol") == "5-way-1-shot"):
            sentences.append("They shrink as images run out.")
    if run.scores and setting("label_noise"):
        sentences.append(_noise_note(run))
    absent = sorted(run.manifest.planned.keys() - set(datasets_of(run, OVERALL)))
    if absent and any("rank" in row for row in rows):
        sentences.append(f"The overall rows lack {', '.join(absent)}, not yet scored.")
    return sentences


def interval_note(interval: str, unit: str) -> str:
    if interval == META_DATASET:
        return f"± is Meta-Dataset's 95% interval over {unit}, which is too narrow for a few."
    return f"± is Student's 95% interval over {unit}."


def title(row: Row) -> str:
    return f"{row['dataset']} (partial)" if row.get("partial") else str(row["dataset"])


def gain(run: Run, row: Row, baseline: str | None) -> str:
    if baseline is None or run.baseline_of(row["method"], baseline) == row["method"]:
        return ""
    return figure(row["gain"], row["gain_ci95"], "+.2f")


def seconds(run: Run, row: Row) -> str:
    """Frozen methods share each image's encoding, so their times are only lower bounds."""
    if "seconds" not in row:
        return ""
    is_frozen = run.manifest.methods[row["method"]].get("adapter") is None
    return f"{'> ' if is_frozen else ''}{row['seconds']:.2f}"


def published_records(run: Run) -> list[Row]:
    rows, reasons = [], departures(run.manifest)
    for source in PUBLISHED:
        for row in published_rows(run, source):
            own = [] if row["method"] in ON_THE_PAPERS_BACKBONE else ["it has another backbone"]
            row |= {"published": source, "interval": META_DATASET, "differs": own + reasons}
            rows.append(row | ({"note": NOTES[row["method"]]} if row["method"] in NOTES else {}))
    return rows


def published_tables(run: Run, overall: bool, called: str = "this run") -> list[Table]:
    """A column for each method."""
    note = f"The last three were set up as {called} is, if its checkpoint is the authors'."
    notes = [note, "These use their own backbones and training."]
    if reasons := departures(run.manifest):
        notes[0] = f"Not comparable with {called}, where {'; '.join(reasons)}."
        notes[1] += f" Not comparable with {called} either."
    tables = []
    for source, note in zip(PUBLISHED, notes, strict=True):
        rows = published_rows(run, source)
        totals = (
            overall_published_rows(rows) if overall and len(comparable_datasets(run)) > 1 else []
        )
        cells = {
            (r["dataset"], r["method"]): figure(r["accuracy"], r["ci95"]) for r in rows + totals
        }
        cells |= {("average rank", row["method"]): figure(row["rank"]) for row in totals}
        sentences = [note, "± is Meta-Dataset's 95% interval over 600 episodes."]
        sentences += ["The mean and the rank are derived from the rest."] if totals else []
        sentences += [NOTES[method] for method in PUBLISHED[source] if method in NOTES]
        if rows:
            heading = f"Published, not measured here: {source}"
            tables.append(Table(heading, crossed("Dataset", cells), note=" ".join(sentences)))
    return tables


def _pairs(run: Run, row: Row, baseline: str) -> str:
    if not gain(run, row, baseline):
        return ""
    datasets = datasets_of(run, row["dataset"]) if "rank" in row else [row["dataset"]]
    return str(sum(len(run.gains(name, row["method"], baseline)) for name in datasets))


def _noise_note(run: Run) -> str:
    share = run.manifest.settings["label_noise"]
    sizes = [(sum(score.shots), len(score.shots)) for score in run.scores]
    # One image of each class keeps its label, so small classes can fall short of the share.
    wrong = sum(min(share * size, size - way) for size, way in sizes) / sum(s for s, _ in sizes)
    return f"Label noise of {share:g} made about {100 * wrong:.0f} in 100 support labels wrong."
