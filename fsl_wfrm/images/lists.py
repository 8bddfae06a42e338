"""A user's list of paths and labels, read by the rule that docs/images.md states."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from fsl_wfrm.errors import InputError
from fsl_wfrm.images.folders import File, has_image_suffix
from fsl_wfrm.images.locating import Locator
from fsl_wfrm.images.names import tidy
from fsl_wfrm.images.tables import SEPARATORS, Row, first_rows, read_text, split_rows, warn_of_rows

_PATHS = ("path", "filepath", "imagepath", "file", "filename", "image", "img", "imagename", "photo")
_LABELS = ("label", "labels", "class", "classname", "category", "target", "choice")
_INDEXES = ("", "Unnamed: 0", "index", "#")
_NAMELESS = {0: "0", 1: "1"}  # The header that pandas gives to columns without names.
_ONE = re.compile(r"(?i)1([.,]0+)?(e\+0+)?|true").fullmatch
_BIT = re.compile(r"(?i)[01]([.,]0+)?(e\+0+)?|true|false|").fullmatch
_PATH_THEN_SPACE = re.compile(r'(?m)^ *([^"\r\n]+?\.[A-Za-z]\w{1,3}) +([^"\r\n]*)(?=\r?$)')


def read_list(path: Path, columns: Sequence[str] = ()) -> list[tuple[File, str, str | None]]:
    """Each listed file, its label, which may be empty, and its group."""
    rows, locator = _rows(path)
    header = _header(rows, locator, [name for name in columns if not name.isdecimal()])
    body = [row for row in rows if row.line > header.line and not row.is_comment()]
    where, *labels = [_column(header, name) for name in columns] or _columns(header, body, locator)

    is_named, groups = labels == header.headed(*_LABELS), header.headed("group")
    start = next((row.line for row in body if locator.names_image(row.cell(where))), 0)
    used = {row.cell(labels[0]) for row in body if row.line >= start and len(row.cells) > 1}
    entries, left_out = dict[tuple[str, str], tuple[File, str, str | None]](), []
    for row in rows:
        cell, names = row.cell(where), [row.cell(labels[0])]
        if row.cell(0).startswith("#") and where and row is not header and locator.find(cell):
            raise row.fault("could be a comment or a label with #. Remove it, or put paths first")
        # Above the first image, a row that shares a label is a faulty entry, and no title.
        is_title = row.line < start and (names[0] not in used or not names[0])
        is_title |= row.line < header.line and not locator.find(cell)
        is_note = (row.cell(0)[:1] == "#" or row.cells == header.cells) and not locator.find(cell)
        if row is header or is_note or (is_title and not has_image_suffix(cell)):
            left_out.append(row)
            continue
        if len(labels) > 1:
            names = [header.cell(column) for column in labels if _ONE(row.cell(column))] or [""]
        elif is_named:
            row.require_within(header)
        if not cell or len(names[0].splitlines()) > 1:
            raise row.fault("has no path, or a label of several lines. Check it and its quotes")
        file, group = locator.only(row, cell), "".join(map(row.cell, groups))
        for name in map(tidy, names):
            if (key := (os.path.normpath(file.absolute()), name)) in entries:
                left_out.append(row)
            entries.setdefault(key, (File.at(file), name, tidy(group) or None))
    warn_of_rows([row for row in left_out if row != header or not row.headed(*_PATHS, *_LABELS)])
    warn_of_rows([r for r in rows if "\n" in "".join(r.cells.values())], "has a quote that runs on")
    return list(entries.values())


def _rows(path: Path) -> tuple[list[Row], Locator]:
    """Split at the separator that sets the most images apart."""
    text = read_text(File.at(path))
    # Between spaces, a path runs to its extension. The rest is one label if the rows are uneven.
    is_even = len({len(rest.split()) for _, rest in _PATH_THEN_SPACE.findall(text)}) == 1
    texts = dict.fromkeys(SEPARATORS, text)
    texts[" "] = _PATH_THEN_SPACE.sub(r'"\1" \2' if is_even else r'"\1" "\2"', text)
    tops = {s: first_rows(split_rows(str(path), texts[s], s)) for s in texts}
    cells = {s: {cell for row in tops[s] for cell in row.cells.values()} for s in texts}
    locator = Locator.for_list(path, set().union(*cells.values()))
    separator = max(texts, key=lambda s: locator.count(cells[s]))
    if locator.count(cells[separator]) == (0, 0):
        raise InputError(
            f"{path} lists no labelled images that can be found. Each row needs an image's path, "
            "from the list's folder, and its label, separated by a comma, a semicolon or a tab."
        )
    return list(split_rows(str(path), texts[separator], separator)), locator


def _header(rows: list[Row], locator: Locator, named: list[str]) -> Row:
    """The row that names the columns, or else the last above the images that heads them all."""
    wanted = [[name] for name in named] or [[*_PATHS, "imageid", "id"], [*_LABELS]]
    for row in rows[:1000]:
        has_image = any(map(has_image_suffix, row.cells.values()))
        is_pandas = row.cell(0) in _INDEXES and (row.cell(1), row.cell(2)) == ("0", "1")
        if (is_pandas and not named) or (not has_image and all(row.headed(*n) for n in wanted)):
            return row
    rows = first_rows(iter(rows))
    paths = locator.fullest(rows, {column for row in rows for column in row.cells})
    first, *later = [row for row in rows if any(locator.names_image(row.cell(c)) for c in paths)]
    below = Counter(item for row in later for item in row.cells.items())
    is_shared = any(below[item] for item in first.cells.items() if item[0] not in paths)
    is_odd = not is_shared and all(max(below[i] for i in r.cells.items()) > 1 for r in later)
    is_odd |= first.cells == _NAMELESS and not _counts([r.cell(0) for r in [first, *later[:5]]])
    if is_odd and later and not any(map(has_image_suffix, first.cells.values())):
        raise first.fault("could be a heading or an entry. Remove it, or add a header row")
    header = Row(0, {}, 0, first.source)
    for row in rows[: rows.index(first)]:
        is_words = not any(below[c, cell] or cell[0].isdigit() for c, cell in row.cells.items())
        is_heading = is_words or row.headed(*_PATHS, *_LABELS) or row.cells == _NAMELESS
        if is_heading and first.cells.keys() <= {0, *row.cells} and not header.headed(*_PATHS):
            header = row
    return header


def _column(header: Row, name: str) -> int:
    found = [int(name) - 1] if name.isdecimal() else header.headed(name)
    if len(found) != 1:
        raise InputError(f'{header.source} has {len(found)} columns "{name}". Check --columns.')
    return found[0]


def _columns(header: Row, body: list[Row], locator: Locator) -> list[int]:
    """That of the paths, and then that of the labels, or one for each class."""
    body = [row for row in body if any(map(locator.names_image, row.cells.values()))]
    named = header.headed(*_LABELS)
    used = sorted({c for row in body for c in row.cells} - {*header.headed("group")} | {*named})
    cells = {column: [row.cell(column) for row in body] for column in used}
    numbers = [c for c in used if "".join(cells[c]).isdecimal() and len({*cells[c]}) == len(body)]
    index = [c for c in numbers if header.cell(c) in _INDEXES and (header.line or c == 0)]
    paths = _preferring(
        [column for column in used if any(map(locator.names_image, cells[column][:200]))],
        lambda c: c not in index or not header.line,
        lambda c: any(map(locator.find, cells[c][:200])),
        lambda c: c in header.headed(*_PATHS),
    )
    paths = _preferring(
        locator.fullest(body[:200], paths),
        lambda c: has_image_suffix(cells[c][0]),
        lambda c: c not in named,
        lambda c: c in header.headed("imageid") or not cells[c][0].isdecimal(),
        lambda c: c > 0 and c in numbers and index == [0] and len(used) > 2 and _counts(cells[0]),
    )
    others = [c for c in used if [c] != paths and not (c in index and (header.line or used[2:]))]
    labels = _preferring(others, lambda c: c in named)
    bits = [c for c in others if header.cell(c) and all(map(_BIT, cells[c]))]
    ones = Counter(sum(bool(_ONE(row.cell(c))) for c in bits) for row in body)
    is_exact = ones[1] == len(body) and len({cell for c in bits for cell in cells[c]}) == 2
    if len(bits) > 1 and bits == others and (is_exact or (not named and 4 * ones[0] < len(body))):
        return [paths[0], *bits]
    if {*labels} < {*bits} and ones[1] > 0.75 * len(body):  # A class may be called "target".
        labels = bits
    readings = [[where, label] for where in paths for label in labels if where != label]
    if not readings:
        raise InputError(f'{header.source} has no column of labels. Add one, headed "label".')
    if len(readings) > 1:
        shown = [f"--columns {p + 1},{c + 1} ({cells[p][0]}: {cells[c][0]})" for p, c in readings]
        raise InputError(
            f"{header.source} can be read in {len(shown)} ways: {'; '.join(shown[:6])}. Choose "
            'one, or head the columns "path" and "label". Put quotes around names with commas.'
        )
    return readings[0]


def _counts(cells: list[str]) -> bool:
    return any(cells == [str(start + i) for i in range(len(cells))] for start in (0, 1))


def _preferring(columns: list[int], *tests: Callable[[int], bool]) -> list[int]:
    """Each test in turn narrows the columns, unless none passes it."""
    for test in tests:
        columns = list(filter(test, columns)) or columns
    return columns
