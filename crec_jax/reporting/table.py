"""A table that can be shown on the terminal and on a page."""

from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    """Cells are text. The first column names the rows; the others hold figures."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""  # For the page alone.

    def text(self) -> str:
        """The title above aligned columns."""
        lines = align([self.header, *self.rows])
        return "\n".join([self.title, *(f"  {line}".rstrip() for line in lines)])


def align(rows: Sequence[Sequence[str]]) -> list[str]:
    """A line for each row, with the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    ]
