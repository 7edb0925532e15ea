"""The audit by people (the paper's Table 2): a sheet to fill in, and its pass rate and kappa."""

import collections
import csv
import io
import itertools
import logging
import random
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath
from PIL import Image, ImageDraw, ImageFont, ImageOps
from sklearn.metrics import cohen_kappa_score

from crec_jax.diagnostics.suite import FACTORS, Pair, Side
from crec_jax.reporting.table import Table, as_text
from input_pipeline.errors import InputError, some_of
from input_pipeline.files import write_atomically
from input_pipeline.sources import sheets
from input_pipeline.sources.fields import Fields
from input_pipeline.text import split_words

_log = logging.getLogger(__name__)

SHEET = "sheet.csv"
_VERDICTS = ("minimal", "answers_right")
_NEEDED = ("pair", "factor", *_VERDICTS)
_MARKS = {
    **dict.fromkeys(["yes", "y", "true", "1", "1.0", "pass", "ok"], True),
    **dict.fromkeys(["no", "n", "false", "0", "0.0", "fail"], False),
}
_PANEL, _CAPTION = (480, 400), 80  # In pixels.


class Verdict(NamedTuple):
    """One person's judgement of one pair."""

    factor: str
    passes: bool  # Minimal, and rightly answered.


def write_sheet(folder: epath.Path, pairs: Sequence[Pair], size: int, seed: int) -> None:
    """Writes a random sample as a CSV file, with a picture of each pair."""
    content = io.StringIO()
    writer = csv.writer(content)
    sides = [f"{name}_{n}" for n in (1, 2) for name in ("prompt", "answer")]
    writer.writerow(["pair", "factor", "picture", *sides, *_VERDICTS, "notes"])
    sample = random.Random(seed).sample(pairs, min(size, len(pairs)))
    for number, pair in enumerate(sample, 1):
        name, picture = f"pictures/{number:04d}.jpg", io.BytesIO()
        draw(pair).save(picture, "JPEG", quality=90)
        write_atomically(folder / name, picture.getvalue())
        texts = [text for side in pair.sides for text in (side.prompt, side.answer)]
        writer.writerow([*map(as_text, [pair.id, pair.factor, name, *texts]), "", "", ""])
    write_atomically(folder / SHEET, content.getvalue().encode("utf-8-sig"))  # As Excel wants it.
    _log.info(
        "Wrote %s. Each person fills a copy's %s with yes or no; give the copies to --audited.",
        folder / SHEET,
        " and ".join(_VERDICTS),
    )


def draw(pair: Pair) -> Image.Image:
    """Both sides beside each other, with their regions, prompts and answers."""
    picture = Image.new("RGB", (2 * _PANEL[0] + 8, _PANEL[1] + _CAPTION), "white")
    for left, side in zip((0, _PANEL[0] + 8), pair.sides, strict=True):
        picture.paste(_panel(side), (left, 0))
        prompt = textwrap.fill(side.prompt, 56, max_lines=3)
        font = ImageFont.load_default(16)
        ImageDraw.Draw(picture).text(
            (left + 4, _PANEL[1]), f"{prompt}\n> {side.answer}", "black", font
        )
    return picture


def read_sheet(path: epath.Path) -> dict[str, Verdict]:
    """The verdicts by pair. Rows that are not filled in yet are left out."""
    verdicts: dict[str, Verdict] = {}
    unfilled = 0
    for row in _rows(path):
        if not any(row[name] for name in _VERDICTS):
            unfilled += 1
            continue
        for name in _VERDICTS:
            if row[name].casefold() not in _MARKS:
                raise row.wrong(name, "yes or no")
        if (factor := row["factor"].casefold()) not in FACTORS:
            raise row.wrong("factor", f"one of {', '.join(FACTORS)}")
        # Some spreadsheets keep the mark that made a cell text, and some drop it.
        if (pair := row.text("pair").removeprefix("'")) in verdicts:
            raise row.wrong("pair", "each pair once; give each person's verdicts in their own file")
        verdicts[pair] = Verdict(factor, all(_MARKS[row[name].casefold()] for name in _VERDICTS))
    if not verdicts:
        raise InputError(f"{path} has no verdicts; fill {' and '.join(_VERDICTS)} with yes or no.")
    if unfilled:
        _log.warning("%s: %d rows are not filled in, and are left out.", path, unfilled)
    return verdicts


def report(sheets: Sequence[dict[str, Verdict]]) -> str:
    """The pass rate over all verdicts, and Cohen's kappa averaged over each two people."""
    factors = collections.defaultdict(set)
    for pair, verdict in (item for sheet in sheets for item in sheet.items()):
        factors[pair].add(verdict.factor)
    if mixed := [pair for pair in factors if len(factors[pair]) > 1]:
        raise InputError(f"The sheets give {some_of(mixed)} two factors; are they of one suite?")
    rows = []
    for name in (*FACTORS, "all"):
        parts = [{p: v.passes for p, v in s.items() if name in (v.factor, "all")} for s in sheets]
        votes = [passes for part in parts for passes in part.values()]
        kappas = [_kappa(*two) for two in itertools.combinations(parts, 2)]
        defined = [kappa for kappa in kappas if kappa is not None]
        rows.append(
            [
                name,
                f"{len(set().union(*parts)):,}",
                f"{sum(votes) / len(votes):.1%}" if votes else "n/a",
                f"{sum(defined) / len(defined):.2f}" if defined else "n/a",
            ]
        )
    return Table("The audit", ["", "pairs", "pass", "kappa"], rows).text()


def _kappa(first: dict[str, bool], second: dict[str, bool]) -> float | None:
    """On the pairs that both judged. Undefined when every verdict is the same."""
    a, b = ([part[pair] for pair in first if pair in second] for part in (first, second))
    return float(cohen_kappa_score(a, b)) if len({*a, *b}) == 2 else None


def _rows(path: epath.Path) -> list[Fields]:
    """The rows below the header, which may stand under a title and have any usual delimiter."""
    sheet = sheets.read_csv(
        path,
        lambda cells: all(list(map(_column, cells)).count(name) == 1 for name in _NEEDED),
        f"the columns {', '.join(_NEEDED)}, once each, as in the sheet that --audit writes",
        is_ragged=True,
    )
    return [
        Fields({_column(k): cell for k, cell in r.values.items()}, r.origin) for r in sheet.rows
    ]


def _column(cell: str) -> str:
    return "_".join(split_words(cell))


def _panel(side: Side) -> Image.Image:
    image = side.photo.load()
    panel = ImageOps.contain(image, _PANEL)
    for box in side.region:
        corners = [value * panel.width / image.width for value in box]
        ImageDraw.Draw(panel).rectangle(corners, outline="cyan")
    return panel
