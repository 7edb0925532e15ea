"""Users' own data as CSV or JSON Lines: an image path, a query and a box in each row."""

import csv
import io
import itertools
import logging
import re
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from etils import epath

from input_pipeline import boxes, text
from input_pipeline.errors import InputError, some_of
from input_pipeline.records import Record
from input_pipeline.sources import columns, files, numbers
from input_pipeline.sources.columns import Columns
from input_pipeline.sources.fields import Fields
from input_pipeline.sources.photos import PhotoFinder
from input_pipeline.sources.splits import split_name

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_HEADER_ROWS = 20  # How far down the header may stand, below titles and notes.
_EMPTY = frozenset({"", "na", "n/a", "nan", "null", "none"})  # As R, pandas and people write it.
_FORMULA_ERROR = re.compile(r"#(NAME\?|N/A|(REF|VALUE|ERROR|DIV/0)!)")


def read_csv(path: epath.Path, photos: PhotoFinder) -> Iterator[Record]:
    """The records of a table whose cells are parted by commas, semicolons, tabs or bars."""
    delimiter, header, rows = csv_table(
        path,
        lambda cells: columns.is_header(cells) * (1 + columns.has_box(cells)),
        "columns named image and query, such as 'image,query,x1,y1,x2,y2'",
    )
    layout = columns.find(header["names"], header.origin)
    _report_unused(header["names"], [layout], path)
    box_cells = [row[name] for row in rows for name in layout.box]
    marks = numbers.decimal_marks(box_cells)
    # Semicolons come from places with a decimal comma, where 1.234 may be a thousand and more.
    if not marks and delimiter != ";" and not any("," in cell for cell in box_cells):
        marks = {"."}
    return (_record(row, layout, photos, marks) for row in rows)


def read_objects(rows: Sequence[Fields], path: epath.Path, photos: PhotoFinder) -> Iterator[Record]:
    """The records of JSON objects whose keys are the column names."""
    first_rows = {tuple(row.values): row for row in reversed(rows)}
    boxed = [names for names in first_rows if columns.has_box(names)]
    layouts = {}
    for names, row in reversed(first_rows.items()):
        # Some writers drop null fields. An unknown field, though, may be a misspelt box.
        fuller = (other for other in boxed if set(names) <= set(other))
        all_names = names if names in boxed else next(fuller, names)
        layouts[names] = columns.find(all_names, row.origin)
    _report_unused(list(itertools.chain(*layouts)), list(layouts.values()), path)
    has_splits = any(layout.split for layout in layouts.values())
    for row in rows:
        layout = layouts[tuple(row.values)]
        if has_splits and not layout.split:
            raise InputError(f"{row.origin}: the split is missing; give it in every row or none.")
        yield _record(row, layout, photos, set())


def csv_table(
    path: epath.Path, rate: Callable[[list[str]], int], expected: str, is_ragged: bool = False
) -> tuple[str, Fields, list[Fields]]:
    """The delimiter, the header and the rows. Of the first lines, the header is rated highest.

    In a ragged table, rows may stop early or fill columns that have no name.
    """
    content = files.read_text(path)
    lines = list(itertools.islice(io.StringIO(content[:100_000], newline=None), _HEADER_ROWS))
    candidates = [
        (delimiter, number, [cell.strip() for cell in cells])
        for number, line in enumerate(lines, 1)
        for delimiter in _DELIMITERS
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    ]
    delimiter, start, header = max(candidates, key=lambda c: rate(c[2]), default=(",", 0, []))
    if not rate(header):
        first = next((line.strip() for line in lines if line.strip()), "")
        raise InputError(
            f"{path}: expected a header with {expected}; the file starts with {first[:100]!r}."
        )
    width = max(index for index, name in enumerate(header) if name or is_ragged) + 1
    rows = []
    for line, cells in _csv_rows(content, delimiter, path):
        if line <= start or _repeats(header, cells):
            continue
        if any(cells[width:]) or (len(cells) < width and not is_ragged):
            raise InputError(
                f"{path}, line {line}: the row has {len(cells)} cells but the header has {width}. "
                f"Keep the empty cells, and quote text that holds {delimiter!r}."
            )
        values = itertools.zip_longest(header[:width], cells[:width], fillvalue="")
        rows.append(Fields(dict(values), f"{path}, line {line}"))
    return delimiter, Fields({"names": header}, f"{path}, line {start}"), rows


def _csv_rows(content: str, delimiter: str, path: epath.Path) -> Iterator[tuple[int, list[str]]]:
    """The rows that aren't blank, each with the line that it starts on."""
    stream = io.StringIO(content, newline="")
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: not valid CSV ({error}). Check that its quotes are closed, "
            "and doubled inside a quoted cell."
        ) from error


def _repeats(header: list[str], cells: list[str]) -> bool:
    """Whether a row is the header again, as in files that were joined end to end."""
    return cells[1:] == header[1:] and columns.plain(cells[0]) == columns.plain(header[0])


def _report_unused(names: Sequence[str], layouts: Sequence[Columns], path: epath.Path) -> None:
    used = {name for c in layouts for name in (c.image, c.query, c.split, *c.box)}
    if unused := [name for name in dict.fromkeys(names) if name and name not in used]:
        logger.warning("%s: ignored the columns %s.", path, some_of(map(repr, unused)))


def _record(row: Fields, layout: Columns, photos: PhotoFinder, marks: set[str]) -> Record:
    query = row.text(layout.query)
    if _FORMULA_ERROR.fullmatch(query):
        raise row.wrong(layout.query, "words, not a spreadsheet's error; format the cell as text")
    return Record(
        photo=photos.by_path(row.text(layout.image), row.origin),
        query=text.parse_query(query, row.origin),
        box=None,
        split=split_name(row.text(layout.split)) if layout.split else "train",
        origin=row.origin,
    ).with_boxes(_boxes(row, layout, marks))


def _boxes(row: Fields, layout: Columns, marks: set[str]) -> list[boxes.Box]:
    cells = [row.values.get(name) for name in layout.box]
    groups = [cells]
    if len(cells) == 1 and isinstance(cell := cells[0], str):
        groups = [[part] for part in re.split(r"[\])]\s*[,;]?\s*[\[(]", cell)]
    elif len(cells) == 1 and isinstance(cell, list) and all(isinstance(x, list) for x in cell):
        groups = [[part] for part in cell]
    return [box for group in groups if (box := _box(row, group, layout, marks))]


def _box(row: Fields, cells: list[Any], layout: Columns, marks: set[str]) -> boxes.Box | None:
    names = layout.box
    if len(names) == 1:
        names, cells, marks = names * 4, _unpack(cells[0]), {"."}
    if all(map(_is_empty, cells)):
        return None
    if len(cells) != 4 or any(map(_is_empty, cells)):
        raise InputError(
            f"{row.origin}: the box is {reprlib.repr(cells)}; expected four numbers, "
            "or none when nothing fits."
        )
    values = [_number(*pair, marks, row.origin) for pair in zip(names, cells, strict=True)]
    if all(0 <= value <= 1 for value in values):
        raise InputError(
            f"{row.origin}: the box is {values}; expected pixels, not fractions of the photo. "
            "Leave the box empty when nothing fits."
        )
    return boxes.check_area(layout.to_box(values), row.origin)


def _unpack(cell: Any) -> list[Any]:
    """The numbers of a one-column box: a list, or text such as "[1, 2, 3, 4]" or "1 2 3 4"."""
    if isinstance(cell, str):
        return re.split(r"\s*[,;]\s*|\s+", cell.strip("[]() "))
    return cell if isinstance(cell, list) else [cell]


def _is_empty(cell: Any) -> bool:
    return str(cell).strip().casefold() in _EMPTY


def _number(name: str, cell: Any, marks: set[str], origin: str) -> float:
    try:
        return numbers.parse_number(str(cell).strip(), marks if isinstance(cell, str) else {"."})
    except ValueError as error:
        raise InputError(f"{origin}: {name} is {reprlib.repr(cell)}, {error}.") from error
