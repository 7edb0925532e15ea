import collections
import random

from crec_jax.generation import balance
from crec_jax.generation.edits import Edit
from input_pipeline.records import AttributeType


def choose(queries, colors):
    options = [
        [balance.Option(Edit(0, c, AttributeType.COLOR), 0.0) for c in colors if c != query[0]]
        for query in queries
    ]
    return balance.choose(queries, options, None, 2, random.Random(0))


def test_replacements_are_as_common_as_the_words_they_replace():
    counts = {"red": 400, "blue": 300, "green": 200, "pink": 20}
    queries = [(color, "shirt") for color, count in counts.items() for _ in range(count)]
    chosen = collections.Counter(e.word for c in choose(queries, counts) for e in c.edits)
    assert chosen.total() == len(queries)
    assert all(abs(chosen[color] - count) <= 0.05 * count + 2 for color, count in counts.items())


def test_a_word_that_no_true_query_uses_is_soon_refused():
    choices = choose([("red", "shirt")] * 300, ["mauve"])
    assert sum(len(choice.edits) for choice in choices) < 5
