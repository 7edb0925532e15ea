"""Presents the lines of `compare`: as a table, as a spreadsheet, or as a plot."""

import csv
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from crec_jax.evaluation.compare import METRICS, TableLine
from crec_jax.evaluation.metrics import full_scale
from crec_jax.evaluation.summary import decimals
from crec_jax.reporting.table import Table, as_text
from input_pipeline.errors import InputError

_PANEL_INCHES = (4.5, 3.4)
_DOTS_PER_INCH = 150


def table(lines: Sequence[TableLine]) -> Table:
    """Lays out the lines of `compare` as a table to be read."""
    splits = {line.split for line in lines}

    rows = [
        [
            (f"{line.split}: {line.name}" if len(splits) > 1 else line.name)
            + (f" ({line.remark})" if line.remark else ""),
            f"{line.rows:,}",
            *(_cell(line, name) for name in line.estimates),
        ]
        for line in lines
    ]
    header = ["" if len(splits) > 1 else lines[0].split, "Rows"]
    return Table(_title(lines), [*header, *(METRICS[name] for name in lines[0].estimates)], rows)


def table_by_splits(lines: Sequence[TableLine]) -> Table:
    """Lays out the same lines with a column for each split and metric, as the paper does."""
    counts = {line.split: line.rows for line in reversed(lines)}
    columns = list(dict.fromkeys((line.split, name) for line in lines for name in line.estimates))
    cells: dict[str, dict[tuple[str, str], str]] = {}
    for line in sorted(lines, key=lambda line: line.kind == "difference"):
        label = line.name + (f" ({line.remark})" if line.remark else "")
        while any(split == line.split for split, _ in cells.get(label, ())):
            label += " "  # Two runs have the same name.
        cells.setdefault(label, {}).update(
            {(line.split, x): _cell(line, x) for x in line.estimates}
        )
    header = [f"{split} ({counts[split]:,} rows): {METRICS[name]}" for split, name in columns]
    rows = [[label, *(own.get(column, "-") for column in columns)] for label, own in cells.items()]
    return Table(_title(lines), ["", *header], rows)


def spreadsheet(lines: Sequence[TableLine]) -> str:
    """Formats the lines of `compare` as CSV, with each number in a column of its own."""
    content, names = io.StringIO(), list(lines[0].estimates)
    writer = csv.writer(content, lineterminator="\n")
    parts = [name + end for name in names for end in ("", "_low", "_high", "_sd")]
    writer.writerow(["split", "name", "kind", "rows", *parts, "remark"])
    for line in lines:
        numbers = [
            None if number is None else round(number, 4)
            for name, x in line.estimates.items()
            for number in (x.value, *(x.interval or (None, None)), line.spread.get(name))
        ]
        labels = [as_text(line.split), as_text(line.name), line.kind]
        writer.writerow([*labels, line.rows, *numbers, line.remark])
    return content.getvalue()


def plot(lines: Sequence[TableLine]) -> Image.Image:
    """Draws each metric against each numeric key that the runs vary, as the paper's Figure 5 does.

    Args:
        lines: The lines of `compare`. A key's panel shows the runs that equal the first in all
            other keys. A bar is the standard deviation over seeds, or else the 95% interval.

    Returns:
        The picture.

    Raises:
        InputError: The runs vary no numeric key.
    """
    from matplotlib.figure import Figure  # It is slow to import.

    points = [(line.settings, line) for line in lines if line.settings]
    first = points[0][0] if points else {}
    panels = {
        key: [(own[key], line) for own, line in points if own | {key: value} == first]
        for key, value in first.items()
        if all(type(own[key]) in (int, float) for own, _ in points)
    }
    if not (panels := {key: x for key, x in panels.items() if len({at for at, _ in x}) > 1}):
        raise InputError("--plot needs runs that differ in one numeric config key at a time.")
    width, height = _PANEL_INCHES
    figure = Figure((width * len(panels), height), _DOTS_PER_INCH, layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (key, members) in zip(all_axes, panels.items(), strict=True):
        members.sort(key=lambda member: member[0])
        for split in dict.fromkeys(line.split for _, line in members):
            for name in lines[0].estimates:
                shown = [(x, *_bar(line, name)) for x, line in members if line.split == split]
                if shown := [each for each in shown if each[1] is not None]:
                    # The metrics share an axis, so AUROC is drawn in percent like the others.
                    scale = 100 / full_scale(name)
                    x, y, below, above = (np.array(shown) * (1, scale, scale, scale)).T
                    label = f"{METRICS[name]} ({split})".replace("$", r"\$")
                    axes.errorbar(x, y, (below, above), marker="o", capsize=3, label=label)
        axes.set(xlabel=key, ylabel="%", xticks=sorted({x for x, _ in members}))
        axes.grid(alpha=0.3)
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(content := io.BytesIO(), format="png")
    return Image.open(content).convert("RGB")


def _bar(line: TableLine, name: str) -> tuple[float | None, float, float]:
    """Returns a metric's value, and how far its bar reaches below and above it."""
    estimate, spread = line.estimates[name], line.spread.get(name, 0.0)
    if estimate.value is None or not estimate.interval:
        return estimate.value, spread, spread
    low, high = estimate.interval
    return estimate.value, max(estimate.value - low, 0), max(high - estimate.value, 0)


def _cell(line: TableLine, name: str) -> str:
    sign = "+" if line.kind == "difference" else ""
    spread = f" ± {line.spread[name]:.{decimals(name)}f}" if name in line.spread else ""
    return line.estimates[name].text(decimals(name), sign) + spread


def _title(lines: Sequence[TableLine]) -> str:
    spread = " ± is the standard deviation over seeds." * any(line.spread for line in lines)
    return f"Brackets hold 95% intervals from resampling the photos.{spread}"
