"""Which rows each training stage sees, and which of them share a pass through the backbone."""

import collections
import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from input_pipeline.records import Photo, Record, by_photo

# A unit is drawn once per epoch: an object with its sentences, or a pair with its two rows.
Unit = tuple[Record, ...]


@dataclasses.dataclass(frozen=True)
class Stage:
    """A stage's rows, cut into chunks of one photo and at most `queries` rows."""

    photos: list[tuple[Photo, list[Unit]]]
    queries: int
    unit_rows: int  # 2 where a unit's rows go together, 1 where they are alternatives.
    is_judged: bool  # Whether the counterfactual head trains.

    def chunks(self) -> list[tuple[int, int]]:
        """One epoch: each chunk's photo, and its number within that photo."""
        return [
            (index, chunk)
            for index, (_, units) in enumerate(self.photos)
            for chunk in range(self._chunk_count(units))
        ]

    def rows(self, photo: int, chunk: int, rng: np.random.Generator) -> list[Record]:
        """A chunk's rows. A photo's chunks split its units between them, given equal `rng`s."""
        units = self.photos[photo][1]
        chosen = [units[i] for i in rng.permutation(len(units))[chunk :: self._chunk_count(units)]]
        if self.unit_rows == 2:
            return [row for unit in chosen for row in unit]
        # One random sentence for each object, then second sentences while there is room.
        ranked = [
            (rank, row)
            for unit in chosen
            for rank, row in zip(rng.permutation(len(unit)), unit, strict=True)
        ]
        return [row for _, row in sorted(ranked, key=lambda item: item[0])[: self.queries]]

    def steps_per_epoch(self, photos_per_step: int) -> float:
        """The steps that show as many samples as one of the paper's epochs.

        That is one sentence per object in the first stage, and every row in the second.
        """
        counts = [self._chunk_count(units) for _, units in self.photos]
        sizes = [sum(map(len, units)) for _, units in self.photos]
        shown = sum(min(size, n * self.queries) for size, n in zip(sizes, counts, strict=True))
        wanted = sum(sizes) if self.unit_rows == 2 else sum(len(units) for _, units in self.photos)
        return wanted / shown * sum(counts) / photos_per_step if shown else 0.0

    def _chunk_count(self, units: list[Unit]) -> int:
        return math.ceil(len(units) / (self.queries // self.unit_rows))


def plan_stages(
    records: Sequence[Record], queries: int, counterfactuals: bool
) -> tuple[Stage, Stage]:
    """Plain REC on the true queries, then the pairs. Without any negative, the second is empty.

    With `counterfactuals` off, the second stage keeps each pair's true row alone (Table 7).
    """
    groups = by_photo(records).items()
    has_loose = any(record.is_counterfactual and not record.counterparts for record in records)
    pairs = [(photo, _pairs(rows, has_loose)) for photo, rows in groups]
    unit_rows = 2 if counterfactuals and queries > 1 else 1
    if unit_rows == 1:
        pairs = [(photo, _single_rows(units, counterfactuals)) for photo, units in pairs]
    pairs = [(photo, units) for photo, units in pairs if units]
    objects = [(photo, units) for photo, rows in groups if (units := _objects(rows))]
    # A head that never sees a negative learns to accept every query, which is the right answer.
    return Stage(objects, queries, 1, not pairs), Stage(pairs, queries, unit_rows, True)


def _objects(rows: list[Record]) -> list[Unit]:
    """A sentence counts once, however many files and pairs repeat it."""
    sentences: dict[object, dict[object, Record]] = collections.defaultdict(dict)
    for row in rows:
        if row.box is not None:
            target = frozenset(tuple(map(round, box)) for box in row.boxes)
            sentences[target].setdefault(row.query, row)
    return [tuple(group.values()) for group in sentences.values()]


def _pairs(rows: list[Record], with_loose: bool) -> list[Unit]:
    """Matches each true row with its counterfactual. The rows left over go two by two.

    Plain true rows join only where there are plain counterfactual rows to weigh against them.
    """
    waiting = collections.defaultdict(list)
    for row in rows:
        if row.is_counterfactual:
            waiting[row.query, row.counterparts[:1]].append(row)
    units: list[Unit] = []
    loose = []
    for row in rows:
        if row.is_counterfactual:
            continue
        if row.counterparts and (partners := waiting[row.counterparts[0], (row.query,)]):
            units.append((row, partners.pop()))
        elif row.counterparts or with_loose:
            loose.append(row)
    loose += [row for partners in waiting.values() for row in partners]
    half = math.ceil(len(loose) / 2)
    return units + [tuple(loose[index::half]) for index in range(half)]


def _single_rows(units: list[Unit], counterfactuals: bool) -> list[Unit]:
    return [(row,) for unit in units for row in unit if counterfactuals or row.box]
