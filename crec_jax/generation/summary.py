"""The report that ends a run: counts by type (the paper's Table 3), drops, text-only accuracy."""

import collections
from collections.abc import Sequence

from crec_jax.generation.edits import Drop, Outcome, Source
from crec_jax.reporting import text_only
from crec_jax.reporting.table import align
from input_pipeline.records import AttributeType


def summarize(outcomes: Sequence[Outcome]) -> str:
    """A table with a column per split."""
    splits = list(dict.fromkeys(outcome.record.split for outcome in outcomes))
    columns = [_column([o for o in outcomes if o.record.split == split]) for split in splits]
    rows = [["", *splits]] + [[name, *(c[name] for c in columns)] for name in columns[0]]
    return "\n".join(align(rows))


def _column(outcomes: Sequence[Outcome]) -> dict[str, str]:
    originals = [outcome for outcome in outcomes if outcome.source == Source.WRITTEN]
    covered = sum(bool(outcome.edits) for outcome in originals)
    drops = collections.Counter(outcome.drop for outcome in originals)
    types = collections.Counter(edit.type for outcome in outcomes for edit in outcome.edits)
    sources = collections.Counter(outcome.source for outcome in outcomes for _ in outcome.edits)
    rows = [row for outcome in outcomes for pair in outcome.pairs(negatives=1) for row in pair]
    words, pairs = (text_only.accuracy(rows, word_pairs) for word_pairs in (False, True))
    return {
        "Expressions": f"{len(originals):,}",
        "  with a negative": f"{covered:,} ({covered / len(originals):.1%})",
        **{f"  dropped: {drop.value}": f"{drops[drop]:,}" for drop in Drop},
        "Pairs": f"{types.total():,}",
        **{
            f"  A{type_.value} {type_.name.lower().replace('_', ' ')}": f"{types[type_]:,}"
            for type_ in AttributeType
        },
        **{f"  from {s.value}": f"{sources[s]:,}" for s in (Source.PARAPHRASE, Source.EXTENSION)},
        "Text-only accuracy (chance is 50%)": "",
        "  words": "n/a" if words is None else f"{words:.1f}%",
        "  words and word pairs": "n/a" if pairs is None else f"{pairs:.1f}%",
    }
