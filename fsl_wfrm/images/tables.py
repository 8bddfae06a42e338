"""The one reader of rows, and the tables whose columns are known in advance."""

import csv
import io
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import dropwhile, islice
from typing import NamedTuple

from fsl_wfrm.errors import InputError, quoted
from fsl_wfrm.images.folders import File, composed

logger = logging.getLogger(__name__)

SEPARATORS = ",;\t|"
_FORMULA_GUARD = re.compile(r"^'(?='*[-=+@])")


class Row(NamedTuple):
    line: int
    cells: dict[int, str]  # Those that are not empty, by column.
    width: int
    source: str

    def cell(self, column: int) -> str:
        return self.cells.get(column, "")

    def headed(self, *names: str) -> list[int]:
        """The columns with the first of `names` that this row has, in any spelling."""
        headings = {column: plain(cell) for column, cell in self.cells.items()}
        name = next((name for name in map(plain, names) if name in headings.values()), None)
        return [column for column in headings if headings[column] == name]

    def column(self, name: str) -> int:
        found = [int(name) - 1] if name.isdecimal() else self.headed(name)
        if len(found) != 1 or found[0] < 0:
            raise InputError(f'{self.source} has no single column "{name}". Check --columns.')
        return found[0]

    def fault(self, problem: str) -> InputError:
        return InputError(f"Line {self.line} of {self.source} {problem}.")

    def require_within(self, header: "Row") -> None:
        if max(self.cells) >= header.width:
            raise self.fault("has more cells than the header. Put quotes around names")

    def is_comment(self) -> bool:
        return self.cell(0).startswith("# " if len(self.cells) > 1 else "#")


def plain(heading: str) -> str:
    return "".join(filter(str.isalnum, heading.casefold()))


def read_text(file: File) -> str:
    from bs4 import UnicodeDammit

    # A byte-order mark decides, and then the first of these that fits. The second is Excel's.
    read = UnicodeDammit(file.read(), user_encodings=["utf-8", "windows-1252"])
    if not (encoding := read.original_encoding or "utf-8").startswith("utf"):
        logger.warning("%s is not UTF-8, so it is read as %s. Check it.", file.name, encoding)
    return read.unicode_markup or ""


def split_rows(source: str, text: str, separator: str) -> Iterator[Row]:
    """The rows that are not empty. An apostrophe that guards against a formula is dropped."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            bare = [_FORMULA_GUARD.sub("", c.strip().strip("\ufeff\u200b\x1a\0")) for c in cells]
            if any(bare):
                yield Row(line, {c: cell for c, cell in enumerate(bare) if cell}, len(bare), source)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"Line {line} of {source} cannot be read: {error}.") from None


def first_rows(rows: Iterable[Row]) -> list[Row]:
    """Enough rows that reach a second column to tell what the columns are."""
    sample: list[Row] = []
    with suppress(InputError):  # It may only be the wrong separator.
        sample.extend(islice((r for r in rows if max(r.cells) > 0 and not r.is_comment()), 200))
    return sample


def warn_of_rows(rows: list[Row], why: str = "is left out as a heading or a comment") -> None:
    if rows:
        lines = "".join(f"\n  Line {r.line}: {', '.join(r.cells.values())}" for r in rows)
        logger.warning("Each of these rows of %s %s:%s", rows[0].source, why, lines)


def read_table(file: File, *columns: str) -> Iterator[tuple[Row, dict[str, str]]]:
    """Each row below a header that has `columns`, with its cells by heading."""
    text = read_text(file)
    tops = [(row, s) for s in SEPARATORS for row in first_rows(split_rows(file.name, text, s))]
    headers = [(row, s) for row, s in tops if all(len(row.headed(name)) == 1 for name in columns)]
    if not headers:
        raise InputError(f"{file.name} has no header row with {quoted(columns)}, once each.")
    header, separator = headers[0]
    keys = header.cells | {header.headed(name)[0]: name for name in columns}
    rows = list(split_rows(file.name, text, separator))
    warn_of_rows([row for row in rows if row.line < header.line or row.is_comment()])
    for row in rows:
        if row.line > header.line and not row.is_comment() and row.cells != header.cells:
            row.require_within(header)
            cells = {key: row.cell(column) for column, key in keys.items()}
            if bad := [name for name in columns if len(cells[name].splitlines()) != 1]:
                raise row.fault(f'has no "{bad[0]}" of one line. Fill it in, or check its quotes')
            yield row, cells


def read_names(file: File, pattern: str) -> list[str]:
    """The first cell of each row. Rows above the first name that fits `pattern` are titles."""
    text = read_text(file)
    rows = list(split_rows(file.name, text, max(SEPARATORS, key=text.count)))
    names = {r.line: composed(r.cell(min(r.cells))) for r in rows if not r.is_comment()}
    kept = list(dropwhile(lambda line: not re.fullmatch(pattern, names[line], re.I), names))
    warn_of_rows([row for row in rows if row.line not in kept])
    return [names[line] for line in kept]
