"""Pixel coordinates as spreadsheets write them, with a decimal point or a decimal comma."""

import re
from collections.abc import Iterable

# 1,234 may be a thousand and more, or one and a bit. No photo is 100,000 pixels wide.
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d?([.,])\d{3}")
_GROUPED = re.compile(r"[+-]?[1-9]\d?([.,' \xa0\u202f\u2019])\d{3}(?!\1)([.,]\d+)?")
_NUMBER = re.compile(r"[+-]?(?:\d+(?:([.,])\d*)?|([.,])\d+)(?:[eE][+-]?\d+)?")


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The decimal marks that a file's unambiguous numbers use."""
    matches = (_NUMBER.fullmatch(cell) for cell in cells if not _AMBIGUOUS.fullmatch(cell))
    return {mark for match in matches if match and (mark := match[1] or match[2])}


def parse_number(cell: str, marks: set[str]) -> float:
    """Reads a number of a file whose decimal marks are `marks`; a ValueError says why it can't."""
    if ambiguous := _AMBIGUOUS.fullmatch(cell):
        if len(marks) != 1:
            raise ValueError(
                "which could have a decimal mark or a thousands separator; "
                "save numbers without separators and with two decimals"
            )
        cell = cell if ambiguous[1] in marks else cell.replace(ambiguous[1], "")
    elif grouped := _GROUPED.fullmatch(cell):
        cell = cell.replace(grouped[1], "")
    if not _NUMBER.fullmatch(cell):
        raise ValueError("which is not a number of pixels")
    return float(cell.replace(",", "."))
