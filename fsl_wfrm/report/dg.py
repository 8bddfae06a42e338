"""The rows, tables and notes of a domain-generalisation run's report."""

from collections.abc import Sequence

from fsl_wfrm.report.fewshot import gain, interval_note
from fsl_wfrm.report.overall import overall_dg_rows
from fsl_wfrm.report.published_dg import published_rows
from fsl_wfrm.report.tables import Table, crossed, figure
from fsl_wfrm.results.domains import DomainRun
from fsl_wfrm.results.manifest import ALL_DOMAINS
from fsl_wfrm.results.run import Row

_SUFFIXES = {
    "": "Steps and settings were selected on the sources' validation images.",
    "leave-one-out": "Rows marked leave-one-out were selected on sources left out in turn.",
    "oracle": "Rows marked oracle were selected with the TARGET's labels, so are optimistic.",
    "svm": "Steps and settings were selected on the sources' validation images. An SVM or KNN "
    "was then fitted to other images of each target.",
}


def records(run: DomainRun, baseline: str | None, overall: bool, interval: str) -> list[Row]:
    totals = overall_dg_rows(run, baseline, interval) if overall else []
    return run.summary(baseline, interval) + totals


def datasets_of(run: DomainRun, total: str) -> list[str]:
    return run.manifest.targets


def long_tables(
    run: DomainRun, rows: Sequence[Row], baseline: str | None, interval: str
) -> list[Table]:
    """A row for each target and method."""
    columns = [
        ["Target", *(row["dataset"] for row in rows)],
        ["Method", *(row["method"] for row in rows)],
        ["Seeds", *(str(row["episodes"]) for row in rows)],
        ["Accuracy (%)", *(figure(row["accuracy"], row["ci95"]) for row in rows)],
    ]
    optional = [
        [f"Gain over {baseline}", *(gain(run, row, baseline) for row in rows)],
        ["Selected on (%)", *(figure(row["criterion"]) for row in rows)],
        ["Decathlon score", *(figure(row.get("decathlon_score"), style=".0f") for row in rows)],
    ]
    columns += [column for column in optional if any(column[1:])]
    lines = [list(line) for line in zip(*columns, strict=True)]
    return [Table("", lines, 2, " ".join(notes(run, rows, interval)))]


def further_tables(run: DomainRun, interval: str) -> list[Table]:
    lines = [["Target", "Method", "Setting", "Accuracy (%)", "Selected on (%)"]]
    for row in run.sensitivity(interval):
        names = row["dataset"], row["method"], f"{row['setting']} = {row['value']}"
        lines.append([*names, figure(row["accuracy"], row["ci95"]), figure(row["criterion"])])
    note = "To choose a value by this table's accuracy would be to tune on the target."
    return [Table("Sensitivity", lines, 3, note)] if lines[1:] else []


def notes(run: DomainRun, rows: Sequence[Row], interval: str) -> list[str]:
    used = {name.partition("@")[2] for name in run.manifest.methods}
    sentences = [sentence for suffix, sentence in _SUFFIXES.items() if suffix in used]
    if run.manifest.targets != list(run.manifest.planned):
        sentences.append(
            f'"{ALL_DOMAINS}" was trained on every domain. Its accuracy is on the validation '
            "images that selected it, not on an unseen domain."
        )
    for target in run.manifest.targets:
        copied = [trial for trial in run.trials if trial.dataset == target and trial.copies]
        if copied:
            worst = max(copied, key=lambda trial: trial.copies)
            sentences.append(
                f'Of the {worst.total} scored images of "{target}", a source also has '
                f"{worst.copies}, so its accuracy is optimistic."
            )
    if any(row["ci95"] is not None for row in rows):
        sentences.insert(0, interval_note(interval, "seeds"))
    return sentences


def published_records(run: DomainRun) -> list[Row]:
    return published_rows(run.manifest)


def published_tables(run: DomainRun, overall: bool, called: str = "this run") -> list[Table]:
    """A row for each method."""
    cells: dict[str, dict[tuple[str, str], float]] = {}
    for row in published_rows(run.manifest):
        own = cells.setdefault(row["published"], {})
        own[row["method"], row["dataset"]] = row["accuracy"]
    tables = []
    for source, own in cells.items():
        note = "These are means alone."
        if "DomainBed" in source:
            note += " The ± that DomainBed prints is a standard error, not a 95% interval."
        heading = f"Published, not measured here: {source}"
        decimals = 1 if all(value == round(value, 1) for value in own.values()) else 2
        figures = {place: f"{value:.{decimals}f}" for place, value in own.items()}
        tables.append(Table(heading, crossed("Method", figures), note=note))
    return tables
