"""From annotations to a C-RefCOCO file, by either method."""

import json
from collections.abc import Iterable, Mapping, Sequence

from etils import epath

from crec_jax.generation import default_method, parsing
from crec_jax.generation.attributes import find_attributes
from crec_jax.generation.edits import Expression, Outcome
from crec_jax.generation.settings import Settings
from crec_jax.storage.journal import Journal
from input_pipeline.errors import InputError, some_of
from input_pipeline.files import write_atomically
from input_pipeline.records import Record
from input_pipeline.sources import simrec
from input_pipeline.sources.instances import PhotoInstances


def generate(
    records: Sequence[Record],
    settings: Settings,
    instances: Mapping[int, PhotoInstances] | None = None,
    splits: Sequence[str] | None = None,
    journal: Journal | None = None,
) -> list[Outcome]:
    """An outcome for each true query of the splits (by default, all of them)."""
    journal = journal or Journal()
    true = _true_queries(records)
    available = list(dict.fromkeys(record.split for record in true))
    if not true:
        raise InputError("The annotations hold no query with a box, so there is nothing to edit.")
    if unknown := [split for split in splits or () if split not in available]:
        raise InputError(
            f"The annotations have no true query in split {some_of(map(repr, unknown))}; "
            f"choose --split from {some_of(available, 10)}."
        )
    splits = splits or available
    # Another split's expressions of the same photo are knowledge of it too.
    photos = {record.photo for record in true if record.split in splits}
    context = _analyse([record for record in true if record.photo in photos], journal)
    expressions = [e for e in context if e.record.split in splits]
    if settings.method == "verified":
        return default_method.generate(expressions, context, instances, settings)

    from crec_jax.generation import paper_method  # Only this method needs JAX.

    return paper_method.generate(expressions, settings, journal)


def write_pairs(path: epath.Path, pairs: Iterable[tuple[Record, Record]]) -> None:
    """Writes each true record, then its counterfactual, one row a line."""
    splits: dict[str, list[str]] = {}
    for pair in pairs:
        splits.setdefault(pair[0].split, []).extend(
            json.dumps(simrec.pair_row(record, pair[0].query), separators=(",", ":"))
            for record in pair
        )
    blocks = (
        json.dumps(split) + ":[\n" + ",\n".join(rows) + "\n]" for split, rows in splits.items()
    )
    write_atomically(path, "{" + ",\n".join(blocks) + "}\n")


def _true_queries(records: Sequence[Record]) -> list[Record]:
    """A file of pairs repeats a true query for each of its pairs; it counts once."""
    true = [record for record in records if not record.is_counterfactual]
    paired = {(r.photo, r.query, r.box, r.split): r for r in true if r.counterparts}
    return [record for record in true if not record.counterparts] + list(paired.values())


def _analyse(records: Sequence[Record], journal: Journal) -> list[Expression]:
    queries = list(dict.fromkeys(record.query for record in records))
    parses = journal.map(parsing.parse, queries, "Parsing")
    attributes = {
        query: find_attributes(query, [parsing.Token(*token) for token in tokens])
        for query, tokens in zip(queries, parses, strict=True)
    }
    return [Expression(record, attributes[record.query]) for record in records]
