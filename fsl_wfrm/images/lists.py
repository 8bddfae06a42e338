"""A user's list of paths and labels, read by the rule that docs/data.md states."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from fsl_wfrm.errors import InputError
from fsl_wfrm.images.decoding import SUFFIXES
from fsl_wfrm.images.folders import File, has_image_suffix
from fsl_wfrm.images.locating import Locator
from fsl_wfrm.images.names import group_named, tidy
from fsl_wfrm.images.tables import SEPARATORS, Row, first_rows, read_text, split_rows, warn_of_rows

_PATHS = ["path", "file path", "image path", "file", "file name", "image", "img", "image name"]
_PATHS += ["photo", "image id"]
_LABELS = ["label", "labels", "class", "class name", "category", "target", "choice"]
_is_index = re.compile(r"|Unnamed: 0(\.\d)?|index|#").fullmatch
_is_one = re.compile(r"(?i)1([.,]0+)?(e\+0+)?|true").fullmatch
_is_bit = re.compile(r"(?i)[01]([.,]0+)?(e\+0+)?|true|false|").fullmatch
_SUFFIX = "|".join(map(re.escape, SUFFIXES))
_PATH_THEN_SPACE = re.compile(rf'(?im)^ *([^"\r\n]+?(?:{_SUFFIX})) +([^"\r\n]*)(?=\r?$)')
_NAMELESS = {0: "0", 1: "1"}, {0: "1", 1: "0"}  # pandas' header for columns without names.


def read_list(path: Path, columns: Sequence[str] = ()) -> Iterator[tuple[File, str, str | None]]:
    """Each listed file, its label, which may be empty, and its group."""
    rows, locator = _split(path)
    header = _header(rows, locator, [name for name in columns if not name.isdecimal()])
    body = [row for row in rows if row.line > header.line and not row.is_comment()]
    where, *labels = [header.column(name) for name in columns] or _columns(header, body, locator)
    if columns and (len(labels) != 1 or where in labels):
        raise InputError("--columns takes the paths' column and the labels', such as file,species.")
    groups = header.headed("group")
    for row in _entry_rows(rows, header, where, labels[0], locator):
        if header.cell(labels[0]):
            row.require_within(header)
        names = [row.cell(labels[0])]
        if not row.cell(where) or len(names[0].splitlines()) > 1:
            raise row.fault("has no path, or a label of several lines. Check it and its quotes")
        if len(labels) > 1:
            names = [header.cell(column) for column in labels if _is_one(row.cell(column))] or [""]
        file, group = File.at(locator.only(row, where)), group_named("".join(map(row.cell, groups)))
        yield from ((file, tidy(name), group) for name in names)


def _split(path: Path) -> tuple[list[Row], Locator]:
    """The rows, split at the separator that sets the most images apart."""
    text = read_text(File.at(path))
    # Between spaces, a path runs to its extension. The rest is one label unless it forms columns.
    widths = {len(rest.split()) for _, rest in _PATH_THEN_SPACE.findall(text)}
    is_table = len(widths) == 1 and not re.search(r"(?im)^\w+ +(label|class) *\r?$", text)
    texts = dict.fromkeys(SEPARATORS, text)
    texts[" "] = _PATH_THEN_SPACE.sub(r'"\1" \2' if is_table else r'"\1" "\2"', text)
    tops = {s: first_rows(split_rows(str(path), texts[s], s)) for s in texts}
    cells = {s: {cell for row in tops[s] for cell in row.cells.values()} for s in texts}
    locator = Locator.for_list(path, set().union(*cells.values()))
    found = {s: sum(bool(locator.find(cell)) for cell in cells[s]) for s in texts}
    separator = max(texts, key=lambda s: (locator.count(cells[s]), found[s]))
    if not locator.count(cells[separator]):
        raise InputError(
            f"{path} lists no labelled images that can be found. Each row needs an image's path, "
            "from the list's folder, and its label, separated by a comma, a semicolon or a tab."
        )
    return list(split_rows(str(path), texts[separator], separator)), locator


def _header(rows: list[Row], locator: Locator, given: list[str]) -> Row:
    """The row that names the columns, or else the last row of words above the images."""
    wanted = [[name] for name in given] or [[*_PATHS, "id"], _LABELS]
    for row in rows[:1000]:
        is_named = all(row.headed(*names) for names in wanted)
        is_pandas = _is_index(row.cell(0)) and {0: row.cell(1), 1: row.cell(2)} in _NAMELESS
        if (is_named or is_pandas) and not any(map(has_image_suffix, row.cells.values())):
            return row

    rows = first_rows(rows)
    paths = locator.fullest(rows, {column for row in rows for column in row.cells})
    first, *later = [row for row in rows if locator.count(map(row.cell, paths))]
    below = {item for row in later for item in row.cells.items()}
    header = Row(0, {}, 0, first.source)
    for row in rows[: rows.index(first)]:
        has_numbers = any(cell[0].isdigit() for cell in row.cells.values())
        is_words = below.isdisjoint(row.cells.items()) and not has_numbers
        is_heading = is_words or row.headed(*_PATHS, *_LABELS) or row.cells in _NAMELESS
        is_wide_enough = all(row.cell(column) for column in first.cells if column > 0)
        if is_heading and is_wide_enough and not header.headed(*_PATHS):
            header = row
    return header


def _columns(header: Row, body: list[Row], locator: Locator) -> list[int]:
    """The one reading that fits: the paths' column, then the labels' or one for each class."""
    body = [row for row in body if locator.count(row.cells.values())]
    headed, named = header.headed(*_PATHS), header.headed(*_LABELS)
    used = {*named, *(column for row in body for column in row.cells)} - {*header.headed("group")}
    cells = {column: tuple(row.cell(column) for row in body) for column in sorted(used)}
    numbers = [c for c in cells if "".join(cells[c]).isdecimal()]
    index = [c for c in numbers if len(cells) > 2 and _is_index(header.cell(c))]
    if not header.line:
        index = [c for c in index if c == 0 and len(set(cells[c])) == len(body)]

    files = [c for c in cells if 2 * sum(map(has_image_suffix, cells[c])) > len(body)]
    paths = [c for c in cells if any(map(locator.find, cells[c][:200]))] or files
    for preferred in (headed, files, used - set(named)):
        paths = [c for c in paths if c in preferred] or paths
    counting = tuple(map(str, range(len(body) + 1)))
    counts = (counting[:-1], counting[1:])  # An index that skips about may be the images' numbers.
    row_numbers = [c for c in index if header.headed("id") or cells[c] in counts]
    paths = [c for c in locator.fullest(body[:200], paths) if c not in row_numbers] or paths
    if set(paths) <= set(numbers):  # They may match by chance, while the real files are elsewhere.
        paths += [c for c in files if "://" not in cells[c][0] and (c in headed or not header.line)]

    others = [c for c in cells if [c] != paths and c not in index]
    labels = [c for c in others if c in named] or [c for c in others if c not in files]
    bits = [c for c in others if header.cell(c) and all(map(_is_bit, cells[c]))]
    ones = Counter(sum(bool(_is_one(row.cell(c))) for c in bits) for row in body)
    may_be_class = labels == [c for c in header.headed("target") if c in bits]
    if paths and len(bits) > 1 and (ones[0] < len(body) / 4 or (may_be_class and max(ones) == 1)):
        is_exact = ones[1] == len(body) and len({cell for c in bits for cell in cells[c]}) == 2
        if bits == others and (not named or (is_exact and (may_be_class or len(bits) > 2))):
            return [paths[0], *bits]
        labels = bits if may_be_class else labels

    readings = {(cells[p], cells[c]): [p, c] for p in paths for c in labels if p != c}
    shown = [f"--columns {p + 1},{c + 1} ({x[0]}: {y[0]})" for (x, y), (p, c) in readings.items()]
    if not readings:
        raise InputError(f'{header.source} has no column of labels. Add one, headed "label".')
    if len(readings) > 1:
        raise InputError(
            f"{header.source} can be read in {len(shown)} ways: {'; '.join(shown[:6])}. Choose "
            'one, or head the columns "path" and "label". Quote names with commas or spaces.'
        )
    return readings.popitem()[1]


def _entry_rows(rows: list[Row], header: Row, path: int, label: int, locator: Locator) -> list[Row]:
    """All but the header, titles and comments."""
    listed = [r for r in rows if r.line > header.line and locator.names_image(r.cell(path))]
    if not listed:
        raise InputError(f"{header.source} lists no labelled images in column {path + 1}.")
    # Beside images such as 7.png, "Batch,7" may be a title, and "0,1" may be pandas' header.
    first, uses = listed[0], Counter(row.cell(label) for row in listed)
    stands_alone = [name for name in uses if uses[name] == 1] == [first.cell(label)]
    is_title = stands_alone and not header.line and path > 0 and first.cell(path).isdecimal()
    is_nameless = first.cells in _NAMELESS and (first.cell(0) == "0" or not header.line)
    counts_on = [row.cell(path) for row in listed[:3]] in (["0", "1", "2"], ["1", "2", "3"])
    if is_title or (is_nameless and not counts_on):
        raise first.fault("could be a heading or an entry. Remove it, or add a header row")

    entries, left_out = [], []
    for row in rows:
        exists = bool(locator.find(row.cell(path)))
        if row.cells == header.cells:
            is_entry = False
        elif row.cell(0).startswith("#"):
            if exists and path > 0:
                raise row.fault("could be a comment or a label. Remove it, or put paths first")
            is_entry = exists
        elif row.line >= first.line or has_image_suffix(row.cell(path)):
            is_entry = True
        else:  # A title shares no label with the entries, but a misspelt entry does.
            shares_label = bool(row.cell(label)) and row.cell(label) in uses
            is_entry = shares_label and (exists or row.line > header.line)
        if is_entry:
            entries.append(row)
        elif row is not header or not header.headed(*_PATHS, *_LABELS):
            left_out.append(row)
    warn_of_rows(left_out)
    warn_of_rows([r for r in rows if "\n" in "".join(r.cells.values())], "has a quote that runs on")
    return entries
