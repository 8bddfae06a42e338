"""The report of a run, or of several side by side, in each format."""

import json
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from types import ModuleType

from fsl_wfrm.errors import InputError, quoted, require_choice
from fsl_wfrm.report import dg, fewshot
from fsl_wfrm.report.comparing import Block, blocks_of
from fsl_wfrm.report.latex import as_latex, readable
from fsl_wfrm.report.published import departures
from fsl_wfrm.report.tables import Table, csv_line
from fsl_wfrm.report.wide import wide_tables
from fsl_wfrm.results.manifest import Manifest
from fsl_wfrm.results.names import stored_name
from fsl_wfrm.results.run import Row, Run
from fsl_wfrm.results.statistics import INTERVALS, STUDENT

FORMATS = ("table", "json", "csv", "markdown", "latex", "html")

_COLUMNS = ("dataset", "method", "episodes", "accuracy", "ci95")
_OPTIONAL_COLUMNS = (
    "gain",
    "gain_ci95",
    "rank",
    "partial",
    "published",
    "differs",
    "standard_error",
    "gain_standard_error",
    "criterion",
    "decathlon_score",
)


def render(
    runs: Run | Sequence[Run],
    style: str = "table",
    baseline: str | None = None,
    *,
    interval: str = STUDENT,
    overall: bool | None = None,
    published: bool | None = None,
    seconds: bool = False,
    projection: str | None = None,
) -> str:
    """People get the overall and published rows where they apply; programs only if they ask."""
    require_choice("format", style, FORMATS)
    require_choice("interval", interval, INTERVALS)
    if projection is not None:
        require_choice("projection", projection, ("pca", "tsne"))
    blocks = blocks_of([runs] if isinstance(runs, Run) else runs)
    kind = dg if blocks[0].run.manifest.is_dg else fewshot
    for_people = style not in ("json", "csv")
    if overall is None:
        overall = for_people and any(len(block.run.manifest.targets) > 1 for block in blocks)
    if published is None:
        published = for_people
    _fill(kind, blocks, baseline, overall, interval)
    if seconds:
        _add_seconds(blocks)

    if not for_people:
        rows = [row | block.fields for block in blocks for row in block.rows]
        if published:
            rows += [row for block in blocks for row in _published_records(kind, block)]
        return json.dumps(rows, indent=2) if style == "json" else _csv(rows)
    tables = _tables(kind, blocks, style, interval)
    if published:
        tables += _published_tables(kind, blocks, style, overall)
    if style == "html":
        return _page(blocks, tables, projection, interval)
    write = {"table": Table.as_text, "markdown": Table.as_markdown, "latex": as_latex}
    return "\n\n".join(map(write[style], tables))


def _fill(
    kind: ModuleType, blocks: Sequence[Block], baseline: str | None, overall: bool, interval: str
) -> None:
    """Gains are within a run, so one that lacks the baseline has none."""
    known = dict.fromkeys(name for block in blocks for name in block.run.baselines())
    if baseline is not None:
        baseline = stored_name(baseline, known)
        require_choice("baseline", baseline, known)
    for block in blocks:
        block.baseline = baseline if baseline in block.run.baselines() else None
        block.rows = kind.records(block.run, block.baseline, overall, interval)


def _add_seconds(blocks: Sequence[Block]) -> None:
    if blocks[0].run.manifest.is_dg:
        raise InputError("--seconds times episodes, and a run of `dg` has none. Leave it out.")
    devices = dict.fromkeys(device for block in blocks for device in block.devices())
    if len(devices) > 1:
        raise InputError(
            f"These scores were made on {quoted(devices)}, so their times cannot be compared. "
            "Leave out --seconds, or time a few episodes in a new run on one machine."
        )
    for block in blocks:
        for row in block.rows:
            datasets = block.datasets(fewshot, row)
            scores = (s for name in datasets for s in block.run.scores_of(name, row["method"]))
            row["seconds"] = median(score.seconds for score in scores)


def _tables(kind: ModuleType, blocks: Sequence[Block], style: str, interval: str) -> list[Table]:
    first = blocks[0]
    if style in ("table", "markdown") and len(blocks) == 1:
        tables: list[Table] = kind.long_tables(first.run, first.rows, first.baseline, interval)
    else:
        spell = readable if style == "latex" else str
        tables = wide_tables(kind, blocks, interval, spell, marks_best=style != "table")
    for block in blocks:
        further = kind.further_tables(block.run, interval)
        tables += [replace(table, title=block.titled(table.title)) for table in further]
    return tables


def _published_records(kind: ModuleType, block: Block) -> list[Row]:
    """Beside several runs, `differs` is of the one that `beside` names."""
    rows: list[Row] = kind.published_records(block.run)
    return [row | {"beside": block.name} for row in rows] if block.name else rows


def _published_tables(
    kind: ModuleType, blocks: Sequence[Block], style: str, overall: bool
) -> list[Table]:
    """Once, for the run that is nearest to the paper's setting."""
    recognised = [block for block in blocks if kind.published_records(block.run)]
    if not recognised:
        return []
    block = min(recognised, key=lambda block: len(departures(block.run.manifest)))
    called = f"the nearest run here ({block.name})" if block.name else "this run"
    tables: list[Table] = kind.published_tables(block.run, overall, called)
    if kind is fewshot and style in ("latex", "html"):
        return [_transposed(table, "Method") for table in tables]
    return tables


def _transposed(table: Table, corner: str) -> Table:
    header, *body = map(list, zip(*table.lines, strict=True))
    return replace(table, lines=[[corner, *header[1:]], *body])


def _page(
    blocks: Sequence[Block], tables: Sequence[Table], projection: str | None, interval: str
) -> str:
    from fsl_wfrm.report.page import page
    from fsl_wfrm.report.plots import plots  # matplotlib is slow to import.

    drawn, settings = [], []
    for block in blocks:
        own = plots(block.run, block.baseline, projection, interval)
        drawn += [(block.titled(caption), svg) for caption, svg in own]
        settings.append((block.titled("Settings"), settings_of(block.run.manifest)))
    title = "Domain generalisation results" if blocks[0].run.manifest.is_dg else "Few-shot results"
    return page("report.html", title, tables=tables, plots=drawn, settings=settings)


def settings_of(manifest: Manifest) -> list[tuple[str, object]]:
    """A run's settings, for people."""
    facts = [
        (k, launch.get(k)) for launch in manifest.launches[-1:] for k in ("backbone", "device")
    ]
    facts += [
        (key.replace("_", " "), "by the protocol" if value is None else value)
        for key, value in manifest.settings.items()
        if key != "domains"
    ]
    facts += [("domains", ", ".join(manifest.settings["domains"]))] if manifest.is_dg else []
    for name, parts in manifest.methods.items():
        settings = (parts.get("schedule") or {}) | (parts.get("perturbation") or {})
        lists = parts.get("lists", {})
        settings |= {key: " or ".join(map(str, values)) for key, values in lists.items()}
        settings |= dict.fromkeys(parts.get("searched", ()), "searched")
        keys = dict.fromkeys(("steps", "epochs", "lr", "rho", "alpha", *lists))
        shown = [f"{key} {settings[key]}" for key in keys if settings.get(key) is not None]
        learns = parts.get("adapter", manifest.is_dg) or settings.get("steps")
        facts.append((name, ", ".join(shown) if learns else "frozen"))
    return facts


def _csv(rows: Sequence[Row]) -> str:
    found = dict.fromkeys(key for row in rows for key in row)
    ordered = [*_COLUMNS, *(key for key in _OPTIONAL_COLUMNS if key in found)]
    keys = list(dict.fromkeys([*ordered, *found]))
    flat = (row | {"differs": ". ".join(row.get("differs", ()))} for row in rows)
    return "\n".join([csv_line(keys), *(csv_line(map(row.get, keys)) for row in flat)])
