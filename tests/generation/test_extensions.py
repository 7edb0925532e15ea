import random

from hypothesis import given
from hypothesis import strategies as st

from crec_jax.generation import extensions
from crec_jax.generation.edits import Source
from crec_jax.generation.facts import PhotoFacts
from input_pipeline.sources.instances import Instance, PhotoInstances

corners = st.tuples(*[st.integers(5, 200)] * 2, *[st.integers(40, 90)] * 2)
boxes = corners.map(lambda b: (b[0], b[1], b[0] + b[2], b[1] + b[3]))


def photo(*objects):
    return PhotoInstances((300, 300), [Instance(0, box, 0, name, False) for name, box in objects])


def wordings(expression, instances):
    facts, rng = PhotoFacts([expression], instances), random.Random(0)
    found = (e for _ in range(30) for e in extensions.extend(expression, facts, rng))
    return {" ".join(e.record.query) for e in found}


@given(boxes, boxes)
def test_an_added_relation_agrees_with_the_centres(expression, dog, bench):
    x, y = (dog[i] + dog[i + 2] - bench[i] - bench[i + 2] for i in (0, 1))
    holds = {"left": x < 0, "right": x > 0, "above": y < 0, "below": y > 0, "under": y > 0}
    for text in wordings(expression("brown dog", dog), photo(("dog", dog), ("bench", bench))):
        assert [holds[word] for word in text.split() if word in holds] == [True]


def test_a_location_gets_no_relation_on_its_own_axis(expression):
    dog, bench = (10, 10, 70, 70), (100, 10, 170, 70)
    instances = photo(("dog", dog), ("bench", bench))
    assert wordings(expression("dog", dog), instances) == {
        "dog left of bench",
        "dog to the left of the bench",
    }
    assert wordings(expression("dog in front", dog), instances) == {
        "dog in front to the left of the bench"
    }
    assert not wordings(expression("left dog", dog), instances)
    assert not wordings(expression("dog", dog), None)


def test_a_size_needs_whole_objects(expression):
    big, small, cut_off = (10, 10, 140, 140), (200, 40, 260, 100), (240, 40, 300, 100)
    said = expression("white cow on left", big)
    assert wordings(said, photo(("cow", big), ("cow", small))) == {
        f"{word} white cow on left" for word in ("big", "large", "bigger")
    }
    assert not wordings(said, photo(("cow", big), ("cow", cut_off)))


def test_the_opposite_is_a_negative_unless_a_twin_stands_there(record, generate):
    left, middle, right = (10, 10, 70, 70), (110, 10, 170, 70), (210, 10, 270, 70)
    rows = [record("dog", box, photo=n) for n, box in enumerate([left, right] * 10)]

    def extended(twins, share=1.0):
        instances = {
            row.photo.key: photo(("bench", middle), *(("dog", b) for b in twins or [row.box]))
            for row in rows
        }
        outcomes = generate(rows, instances, extensions=share)
        return [o for o in outcomes if o.source == Source.EXTENSION and o.edits]

    alone = extended([])
    assert {e.word for o in alone for e in o.edits if o.record.box == left} == {"right"}
    assert not [o for o in extended([left, right]) if "bench" in o.record.query]
    assert not extended([], share=0)
