"""A run's report in each format."""

import json
from collections.abc import Sequence

from fsl_wfrm.errors import require_choice
from fsl_wfrm.report import dg, fewshot
from fsl_wfrm.report.published_dg import published_rows
from fsl_wfrm.report.tables import Table, csv_line
from fsl_wfrm.results.domains import DomainRun
from fsl_wfrm.results.manifest import Manifest
from fsl_wfrm.results.names import stored_name
from fsl_wfrm.results.run import Row, Run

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
    run: Run,
    style: str = "table",
    baseline: str | None = None,
    *,
    overall: bool | None = None,
    published: bool | None = None,
    projection: str | None = None,
) -> str:
    """People get the overall and published rows where they apply; programs only if they ask."""
    require_choice("format", style, FORMATS)
    if projection is not None:
        require_choice("projection", projection, ("pca", "tsne"))
    for_people, wide = style not in ("json", "csv"), style in ("latex", "html")
    overall = for_people and len(run.manifest.targets) > 1 if overall is None else overall
    published = for_people if published is None else published
    if isinstance(run, DomainRun):
        rows = dg.records(run, baseline, overall)
        rows += published_rows(run.manifest) if published else []
        tables = (dg.wide_tables if wide else dg.long_tables)(run, baseline, overall)
        tables += dg.published_tables(run) if published else []
    else:
        baseline = baseline and stored_name(baseline, run.manifest.methods)
        rows = fewshot.records(run, baseline, overall, published)
        tables = (fewshot.wide_tables if wide else fewshot.long_tables)(run, baseline, overall)
        tables += fewshot.published_tables(run, overall) if published else []

    if not for_people:
        return json.dumps(rows, indent=2) if style == "json" else _csv(rows)
    if style == "html":
        from fsl_wfrm.report.page import page
        from fsl_wfrm.report.plots import plots  # matplotlib is slow to import.

        title = "Domain generalisation results" if run.manifest.is_dg else "Few-shot results"
        drawn, settings = plots(run, baseline, projection), settings_of(run.manifest)
        return page("report.html", title, tables=tables, plots=drawn, settings=settings)
    write = {"table": Table.as_text, "markdown": Table.as_markdown, "latex": Table.as_latex}
    return "\n\n".join(map(write[style], tables))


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
    keys = [*_COLUMNS, *(key for key in _OPTIONAL_COLUMNS if any(key in row for row in rows))]
    flat = (row | {"differs": ". ".join(row.get("differs", ()))} for row in rows)
    return "\n".join([csv_line(keys), *(csv_line(map(row.get, keys)) for row in flat)])
