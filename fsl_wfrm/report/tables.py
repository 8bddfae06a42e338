"""Rows of cells as plain text, Markdown or CSV."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

# An underscore inside a word is inert. A colon, or www's dot, can start a link or an emoji.
_MARKDOWN = re.compile(r"(?i)[\\`*\[\]<>&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")


@dataclass(frozen=True)
class Table:
    title: str
    lines: list[list[str]]
    """The header, then the rows."""
    text_columns: int = 1
    note: str = ""
    bold: Collection[tuple[int, int]] = ()
    """Cells, by their line and column."""
    spans: Sequence[str] = ()
    """A heading above each column's own, which its neighbours may share."""

    @property
    def header(self) -> list[str]:
        """On one line."""
        pairs = zip_longest(self.spans, self.lines[0])
        return [", ".join(filter(None, pair)) for pair in pairs]

    def as_text(self) -> str:
        grid = aligned([self.spans, *self.lines] if self.spans else self.lines, self.text_columns)
        return "\n".join(filter(None, [printable(self.title), grid, printable(self.note)]))

    def as_markdown(self) -> str:
        def escape(text: str) -> str:
            return _MARKDOWN.sub(r"\\\g<0>", printable(text))

        cells = [[escape(cell) for cell in line] for line in [self.header, *self.lines[1:]]]
        for line, column in self.bold:
            cells[line][column] = f"**{cells[line][column]}**"
        parts = escape(self.title), markdown(cells, self.text_columns), escape(self.note)
        return "\n\n".join(filter(None, parts))


def figure(mean: float | None, spread: float | None = None, style: str = ".2f") -> str:
    """A cell such as "81.20 ± 0.45", without what is missing."""
    if mean is None:
        return ""
    if spread is None:
        return format(mean, style)
    digits = int(style[-2])
    least = 10**-digits if spread else 0  # Rounding must not claim certainty.
    return f"{mean:{style}} ± {max(spread, least):.{digits}f}"


def span(counts: Iterable[int]) -> str:
    """One number, or the least and the most."""
    distinct = sorted(set(counts)) or [0]
    return f"{distinct[0]}" if len(distinct) == 1 else f"{distinct[0]} to {distinct[-1]}"


def crossed(corner: str, cells: Mapping[tuple[str, str], str]) -> list[list[str]]:
    """A table's lines, from its cells by row and column."""
    rows, columns = (dict.fromkeys(key[part] for key in cells) for part in (0, 1))
    body = [[row, *(cells.get((row, column), "") for column in columns)] for row in rows]
    return [[corner, *columns], *body]


def printable(text: str) -> str:
    """A name on one line, with no codes that a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def aligned(lines: Sequence[Sequence[str]], left: int) -> str:
    """Plain columns: the first `left` of text, the rest of numbers."""
    return "\n".join(_drawn(lines, left, piped=False))


def markdown(lines: Sequence[Sequence[str]], left: int) -> str:
    """The same, from cells that may hold Markdown of their own."""
    cells = [[cell.replace("|", r"\|") for cell in line] for line in lines]
    _, header, rule, *body, _ = _drawn(cells, left, piped=True)
    widths = [len(part) - 2 for part in rule.strip("|").split("|")]  # Less a space on each side.
    dashes = ["-" * width for width in widths[:left]]
    dashes += ["-" * (width - 1) + ":" for width in widths[left:]]  # A colon aligns to the right.
    return "\n".join([header, f"| {' | '.join(dashes)} |", *body])


def _drawn(lines: Sequence[Sequence[str]], left: int, *, piped: bool) -> list[str]:
    from rich import box, console, table, text  # Slow to import.

    # As Text, a name is never read as rich's markup.
    header, *body = ([text.Text(printable(cell)) for cell in line] for line in lines)
    grid = table.Table(box=box.MARKDOWN if piped else None, pad_edge=piped)
    for position, cell in enumerate(header):
        grid.add_column(cell, justify="left" if position < left else "right")
    for line in body:
        grid.add_row(*line)
    drawn = console.Console(width=1_000_000).render_lines(grid, pad=False)  # So that none wraps.
    return ["".join(segment.text for segment in line).rstrip() for line in drawn]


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
    # One that has apostrophes already gets another, so that a reader can always take one off.
    return text.lstrip("'").lstrip().startswith(("=", "+", "-", "@"))
