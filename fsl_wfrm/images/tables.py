"""Tables whose columns are known, and lists of names, however a spreadsheet saved them."""

import logging
import re
from itertools import takewhile
from pathlib import Path

from fsl_wfrm.errors import InputError, quoted
from fsl_wfrm.images.folders import File, composed
from fsl_wfrm.images.lists import DELIMITERS, Line, first_rows, list_text, plain, split_rows

logger = logging.getLogger(__name__)


def read_table(file: File, *columns: str) -> list[tuple[int, dict[str, str]]]:
    """The line number and the cells of each row. The header must have `columns`, in any spelling.

    Cells are keyed by the header's names, or by the spelling in `columns`.
    """
    path, text = Path(file.name), list_text(file.read(), file.name)
    wanted = {plain(name): name for name in columns}
    headers = (
        (delimiter, row)
        for delimiter in DELIMITERS
        for row in first_rows(path, text, delimiter)
        if wanted.keys() <= set(map(plain, row.cells))
    )
    if (found := next(headers, None)) is None:
        raise InputError(f"{path} has no header row with {quoted(columns)}. Add or correct it.")
    delimiter, header = found
    keys = [wanted.get(plain(cell), cell) for cell in header.cells]
    if twice := [name for name in columns if keys.count(name) > 1]:
        raise InputError(f'{path} has several columns named "{twice[0]}". Rename or remove one.')

    rows, left_out, seen = [], [], {header.cells}
    for row in split_rows(path, text, delimiter):
        if row.first <= header.first or _is_comment(row) or row.cells in seen:
            left_out += [row] if row != header else []
            continue
        cells = {key: row.cell(column) for column, key in enumerate(keys) if key}
        if any(row.cells[len(keys) :]):
            problem = "has more cells than the header. Put quotes around names"
        elif empty := [name for name in columns if not cells[name]]:
            problem = f'has no "{empty[0]}". Fill it in, or remove the row'
        elif any({"\n", "\r"} & set(cells[name]) for name in columns):
            problem = "starts a name of several lines. Check its quotes"
        else:
            seen.add(row.cells)
            rows.append((row.first, cells))
            continue
        raise InputError(f"Line {row.first} of {path} {problem}.")
    if not rows:
        raise InputError(f"{path} has no rows below its header. Download it again.")
    _warn_of(path, left_out)
    return rows


def read_names(file: File, pattern: str) -> list[str]:
    """The first cell of each row. Rows above the first name that fits `pattern` are titles."""
    path, text = Path(file.name), list_text(file.read(), file.name)
    delimiter = max(DELIMITERS, key=text.count)
    rows = list(split_rows(path, text, delimiter))
    names = {row: composed(next(filter(None, row.cells))) for row in rows if not _is_comment(row)}
    for title in list(takewhile(lambda row: not re.fullmatch(pattern, names[row], re.I), names)):
        del names[title]
    _warn_of(path, [row for row in rows if row not in names])
    return list(names.values())


def _is_comment(row: Line) -> bool:
    """A file's name may start with # too, but then a label follows it."""
    return row.cells[0].startswith("#") and (row.cells[0][:2] == "# " or not row.is_wide)


def _warn_of(path: Path, rows: list[Line]) -> None:
    if rows:
        listing = "".join(f"\n  Line {r.first}: {', '.join(filter(None, r.cells))}" for r in rows)
        logger.warning("Leaving out the titles, comments and repeats in %s:%s", path, listing)
