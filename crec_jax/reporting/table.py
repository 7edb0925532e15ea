"""A table that can be shown on the terminal, on a page or in a paper."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_LATEX = str.maketrans(
    {character: rf"\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        # At a row's start, these two would be options of the line break before it.
        "[": "{[}",
        "*": "{*}",
    }
)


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

    def markdown(self) -> str:
        """Without the title. No cell is read as markup."""
        header, *rows = (
            [re.sub(r"[][\\`*_<>|&~$]", r"\\\g<0>", cell) for cell in row] for row in self._lines()
        )
        rule = ["---", *["--:"] * (len(header) - 1)]
        return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))

    def latex(self) -> str:
        """A `tabular` that needs no package. No cell is read as a command."""
        header, *rows = (
            " & ".join(cell.translate(_LATEX) for cell in row) + r" \\" for row in self._lines()
        )
        begin, rule = rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}", r"\hline"
        return "\n".join([begin, rule, header, rule, *rows, rule, r"\end{tabular}"])

    def _lines(self) -> list[list[str]]:
        return [[" ".join(cell.split()) for cell in row] for row in (self.header, *self.rows)]


def align(rows: Sequence[Sequence[str]]) -> list[str]:
    """A line for each row, with the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    ]


def as_text(cell: str) -> str:
    """Keeps a spreadsheet from running a cell as a formula, or reading it as a number or date."""
    return cell if re.match(r"[^\W\d_]", cell) else f"'{cell}"
