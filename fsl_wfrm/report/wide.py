"""Tables as papers print them: a row for each method, a column for each dataset and sampling."""

from collections.abc import Callable, Iterator, Sequence
from types import ModuleType

from fsl_wfrm.report import fewshot
from fsl_wfrm.report.comparing import Block, backbone_of, sampling_of
from fsl_wfrm.report.overall import OVERALL, best_and_ties, tie_rule
from fsl_wfrm.report.tables import Table, figure, span
from fsl_wfrm.results.run import Row
from fsl_wfrm.results.statistics import META_DATASET

Spell = Callable[[str], str]
Cell = tuple[Block, str, str]
"""Where a figure goes: its run, method and heading."""

_RANK, _DECATHLON = "average rank", "Decathlon score"
_LAST = (OVERALL, fewshot.COMPARABLE, _RANK, _DECATHLON)


def wide_tables(
    kind: ModuleType, blocks: Sequence[Block], interval: str, spell: Spell, *, marks_best: bool
) -> list[Table]:
    """`kind` is the module `fewshot` or `dg`, and `spell` gives a name as captions show it."""
    accuracies, gains, times = [], [], []
    best: list[Cell] = []
    for block in blocks:
        rows = _comparable_rows(kind, block, blocks)
        for row in rows:
            method, heading = row["method"], fewshot.title(row)
            cell = block, method, heading
            accuracies.append((cell, figure(row["accuracy"], row["ci95"])))
            gains.append((cell, fewshot.gain(block.run, row, block.baseline)))
            times.append((cell, fewshot.seconds(block.run, row)))
            if row["dataset"] == OVERALL:
                score = figure(row.get("decathlon_score"), style=".0f")
                accuracies.append(((block, method, _RANK), figure(row.get("rank"))))
                accuracies.append(((block, method, _DECATHLON), score))
        best += _best(kind, block, rows, interval) if marks_best else []

    note = " ".join(_caption(kind, blocks, interval, spell, has_bold=bool(best)))
    tables = [_table("Accuracy (%)", accuracies, note, best)]
    if any(text for _, text in gains):
        baseline = next(block.baseline for block in blocks if block.baseline)
        unit = "episodes" if kind is fewshot else "seeds"
        note = f"Points, paired over the {unit} that both methods have, with 95% intervals."
        tables.append(_table(f"Gain over {spell(baseline)}", gains, note))
    if any(text for _, text in times):
        note = f"Medians, on {blocks[0].devices()[0]}."
        note += f" {fewshot.LOWER_BOUNDS}" if any(">" in text for _, text in times) else ""
        tables.append(_table("Seconds an episode", times, note))
    return tables


def _comparable_rows(kind: ModuleType, block: Block, blocks: Sequence[Block]) -> list[Row]:
    """Without its means, if they would share a column with means over more datasets."""
    neighbours = (other for other in blocks if other.sampling == block.sampling)
    datasets = {name for other in neighbours for name in kind.datasets_of(other.run, OVERALL)}
    is_whole = datasets == set(kind.datasets_of(block.run, OVERALL))
    return [row for row in block.rows if is_whole or row["dataset"] in block.run.manifest.planned]


def _best(kind: ModuleType, block: Block, rows: Sequence[Row], interval: str) -> Iterator[Cell]:
    """In each column with an interval. A row selected with the target's labels takes no part."""
    fair = [row for row in rows if not row["method"].endswith("@oracle")]
    for heading in dict.fromkeys(map(fewshot.title, fair)):
        column = [row for row in fair if fewshot.title(row) == heading]
        if len(column) > 1 and any(row["ci95"] is not None for row in column):
            is_tied = tie_rule(block.run, block.datasets(kind, column[0]), interval)
            yield from ((block, method, heading) for method in best_and_ties(column, is_tied))


def _table(
    title: str,
    figures: Sequence[tuple[Cell, str]],
    note: str,
    best: Sequence[Cell] = (),
) -> Table:
    def place(block: Block, method: str, heading: str) -> tuple[tuple[str, str], tuple[str, str]]:
        return (block.backbone, method), (heading, block.sampling)

    cells = {place(*cell): text for cell, text in figures if text}
    rows = _grouped([row for row, _ in cells])
    columns = _grouped([column for _, column in cells])
    columns.sort(key=lambda column: _lateness(column[0]))
    has_backbones = any(backbone for backbone, _ in rows)
    left = ["Backbone", "Method"] if has_backbones else ["Method"]

    headings, samplings = [heading for heading, _ in columns], [own for _, own in columns]
    lines = [left + (samplings if any(samplings) else headings)]
    for row in rows:
        names = row if has_backbones else row[1:]
        lines.append([*names, *(cells.get((row, column), "") for column in columns)])
    places = (place(*cell) for cell in best)
    bold = {(1 + rows.index(row), len(left) + columns.index(column)) for row, column in places}
    spans = [""] * len(left) + headings if any(samplings) else []
    return Table(title, lines, len(left), note, bold, spans)


def _grouped(pairs: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """Once each, with those that begin alike together, and otherwise as they came."""
    firsts = [first for first, _ in pairs]
    return sorted(dict.fromkeys(pairs), key=lambda pair: firsts.index(pair[0]))


def _lateness(heading: str) -> int:
    name = heading.removesuffix(" (partial)")
    return 1 + _LAST.index(name) if name in _LAST else 0


def _caption(
    kind: ModuleType, blocks: Sequence[Block], interval: str, spell: Spell, *, has_bold: bool
) -> list[str]:
    """The setting that all the runs share, and how to read the figures."""
    manifest, all_settings = blocks[0].run.manifest, [b.run.manifest.settings for b in blocks]
    queries, sizes = ({own.get(key) for own in all_settings} for key in ("query", "image_size"))
    counts = span(r["episodes"] for b in blocks for r in b.rows if "rank" not in r)
    setting = "Results on each target domain"
    if kind is fewshot:
        sampling = (
            "Episodes" if blocks[0].sampling else f"{sampling_of(manifest.settings)} episodes"
        )
        setting = f"{sampling} of the {manifest.settings.get('split', 'test')} split"
        if len(queries) == 1 and None not in queries:
            setting += f", with {queries.pop()} queries a class"
    if not blocks[0].backbone:
        setting += f", on {spell(backbone_of(manifest, with_size=True))}"
    elif len(sizes) == 1 and None not in sizes:
        setting += f", at {sizes.pop()} pixels"
    if manifest.settings.get("resize") == "bilinear":
        setting += ", with bilinear resizing"

    unit = "episode" if kind is fewshot else "seed"
    plural = "" if counts == "1" else "s"
    sentences = [f"{setting[0].upper()}{setting[1:]}.", f"A result has {counts} {unit}{plural}."]
    for block in blocks:
        sentences += kind.notes(block.run, block.rows, interval)
    if has_bold:
        test = "an unpaired" if interval == META_DATASET else "a paired"
        scope = " with each backbone" if blocks[0].backbone else ""
        sentences.append(
            f"Bold marks the best{scope}, and those that {test} test at 95% cannot tell from it."
        )
    sentences += [sentence for block in blocks for sentence in block.unfinished()]
    return list(dict.fromkeys(sentences))
