"""The operators, on a made-up scene about which the network and the verifier never err."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crec_jax.models.outputs import Outputs
from crec_jax.parsing.parse import parse
from crec_jax.parsing.word_classes import FUNCTION_WORDS
from crec_jax.photos.instances import Detected, Instances
from crec_jax.photos.reader import share_written
from crec_jax.predict import selection
from crec_jax.predict.calibration import Calibration
from crec_jax.predict.decode import RawPrediction
from crec_jax.predict.evidence import Evidence
from crec_jax.predict.understanding import ParsedQuery
from input_pipeline.boxes import iou
from input_pipeline.text import split_words

VERIFIED = Calibration(verifier_scale=1.0)
SURE = 6.0


class Thing(NamedTuple):
    box: tuple[float, float, float, float]
    facts: str  # Its noun comes first.
    text: str = ""


SCENE = {
    "ann": Thing((0, 0, 20, 60), "girl wearing hat red", "4"),
    "bea": Thing((30, 10, 48, 60), "girl wearing hat blue"),
    "cleo": Thing((60, 30, 72, 60), "girl red", "12"),
    "rex": Thing((100, 30, 140, 60), "dog brown"),
    "anns head": Thing((4, 0, 16, 14), "head"),
    "rexs head": Thing((100, 30, 112, 42), "head"),
}
BOXES = np.float32([thing.box for thing in SCENE.values()])


def content(words):
    return [x for x in words if x not in FUNCTION_WORDS and x not in ("have", "photo")]


def fits(words):
    return np.array([set(content(words)) <= set(x.facts.split()) for x in SCENE.values()])


class Oracle:
    """Stands in for the pretrained models, and counts the verifier's questions."""

    asked = 0

    def is_familiar(self, photo):
        return True

    def class_instances(self, photo, name):
        return None

    def instances(self, photo, noun, offset):
        return Instances(BOXES[fits(noun)], np.full(fits(noun).sum(), 0.95))

    def detections(self, photo, noun, offset, may_tile):
        zeros = np.zeros(len(BOXES))
        return Detected(BOXES, np.eye(len(BOXES)), zeros, zeros, zeros), SURE * (
            fits(noun[-1:]) - 1
        )

    def yes_logits(self, photo, box, questions, is_tight):
        self.asked += len(questions)
        index = iou(box, BOXES).argmax()
        return [SURE if fits(split_words(x))[index] else -SURE for x in questions]

    def share_written(self, photo, box, text):
        return share_written(text, list(SCENE.values())[iou(box, BOXES).argmax()].text)


def network_outputs(phrase):
    """A word is false if it is the noun that nothing has, or if no such noun has it too."""
    noun = [x for x in content(phrase) if any(t.facts.split()[0] == x for t in SCENE.values())]
    is_false = [bool(content([x])) and not fits([x, *noun[:1]]).any() for x in phrase]
    box_logits = np.where(fits(phrase), SURE, -SURE) - 0.1 * np.arange(len(BOXES))
    given_fields = {"boxes": BOXES, "box_logits": box_logits}
    given_fields["word_logits"] = np.where(is_false, SURE, -SURE)
    return Outputs(**dict.fromkeys(Outputs._fields) | given_fields)


def predicted(text, oracle=None):
    query = ParsedQuery(text, parse(text))
    outputs = {phrase: network_outputs(phrase) for phrase in query.phrases}
    return RawPrediction(query, Evidence(None, outputs, oracle or Oracle()))


def names(result):
    by_box = {thing.box: name for name, thing in SCENE.items()}
    return sorted(by_box[box] for box in result.boxes)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("a dog", ["rex"]),
        ("the blue girl", ["bea"]),
        ("a girl not wearing a hat", ["cleo"]),
        ("the girl without a hat", ["cleo"]),
        ("the girl that is not red", ["bea"]),
        ("all the girls", ["ann", "bea", "cleo"]),
        ("how many girls are there?", ["ann", "bea", "cleo"]),
        ("the red girls", ["ann", "cleo"]),
        ("three girls", ["ann", "bea", "cleo"]),
        ("exactly two red girls", ["ann", "cleo"]),
        ("two girls wearing a hat", ["ann", "bea"]),
        ("all the girls except the leftmost one", ["bea", "cleo"]),
        ("all the girls except the blue one", ["ann", "cleo"]),
        ("the second girl from the left", ["bea"]),
        ("the third girl from the right", ["ann"]),
        ("the second red girl from the left", ["cleo"]),
        ("the smallest girl", ["cleo"]),
        ("the tallest girl", ["ann"]),
        ("the head of the dog", ["rexs head"]),
        ("the dog's head", ["rexs head"]),
        ("a horse or a dog", ["rex"]),
        ("the blue girl and the dog", ["bea", "rex"]),
        ("a red girl and a red girl", ["ann", "cleo"]),
        ("the girl with number 12", ["cleo"]),
    ],
)
def test_a_true_query_gets_its_objects(query, expected):
    result = predicted(query).result(VERIFIED)
    assert (result.status, result.mismatch, names(result)) == ("found", None, expected)
    assert result.scores == sorted(result.scores, reverse=True)
    assert result.box_probability == result.scores[0] <= result.probability


@pytest.mark.parametrize(
    ("query", "word"),
    [
        ("a green girl", "green"),
        ("a dog that is not brown", "not"),
        ("a blue girl without a hat", "without"),
        ("four girls", "four"),
        ("exactly two girls", "two"),
        ("three unicorns", "unicorns"),
        ("the fourth girl from the left", "fourth"),
        ("all the dogs except the brown one", "except"),
        ("the head of the horse", "horse"),
        ("the girl and the horse", "horse"),
        ("the girl with number 7", "7"),
    ],
)
def test_a_false_query_names_the_node_that_fails(query, word):
    result = predicted(query).result(VERIFIED)
    assert (result.status, result.mismatch, result.boxes) == ("not_found", word, [])


def test_every_likely_object_of_a_crowd_is_verified_and_read(monkeypatch):
    crowd = {
        f"{x:02d}": Thing(
            (30 * x, 0, 30 * x + 20, 60), f"girl {'red' if x % 10 else 'blue'}", str(x)
        )
        for x in range(70)
    }
    monkeypatch.setitem(globals(), "SCENE", crowd)
    monkeypatch.setitem(globals(), "BOXES", np.float32([x.box for x in crowd.values()]))
    blue = predicted("all the blue girls").result(VERIFIED)
    assert names(blue) == ["00", "10", "20", "30", "40", "50", "60"]
    assert names(predicted("the girl with number 69").result(VERIFIED)) == ["69"]


def test_the_tree_holds_each_nodes_probability():
    tree = predicted("a dog that is not brown").match(VERIFIED).check
    dog, negation = tree.children
    (brown,) = negation.children
    assert (dog.text, negation.kind, brown.text) == ("a dog", "not", "brown")
    assert min(dog.probability, brown.probability) > 0.9
    assert tree.probability == negation.probability == pytest.approx(1 - brown.probability)


def test_the_verifier_is_spared_a_clear_rejection_and_a_model_that_gives_it_no_weight():
    for query, calibration, is_asked in [
        ("a brown dog", VERIFIED, True),
        ("three unicorns", VERIFIED, False),
        ("a brown dog", Calibration(), False),
    ]:
        predicted(query, oracle := Oracle()).result(calibration)
        assert bool(oracle.asked) == is_asked


def test_on_a_photo_unlike_its_training_photos_the_network_cannot_outvote_the_verifier():
    doubtful = Oracle()
    doubtful.yes_logits = lambda photo, box, questions, is_tight: [-0.5] * len(questions)
    assert predicted("a dog", doubtful).result(VERIFIED).found
    doubtful.is_familiar = lambda photo: False
    assert predicted("a dog", doubtful).result(VERIFIED).mismatch == "dog"


def test_top_k_takes_the_place_of_the_querys_number():
    assert names(predicted("a red girl").result(VERIFIED, top_k=2)) == ["ann", "cleo"]
    assert len(predicted("all the girls").result(VERIFIED, top_k=1).boxes) == 1


@given(st.lists(st.floats(0, 1), min_size=1, max_size=5), st.integers(1, 5), st.randoms())
def test_the_probability_of_a_rank_matches_listing_every_outcome(chances, rank, random):
    places = np.array(random.sample(range(20), len(chances)))
    boxes, expected = (
        np.stack([places, places * 0, places + 1, places * 0 + 1], -1),
        0 * places * 1.0,
    )
    for is_real in itertools.product([False, True], repeat=len(chances)):
        from_left = [index for index in places.argsort() if is_real[index]]
        if len(from_left) >= rank:
            expected[from_left[rank - 1]] += np.where(
                is_real, chances, 1 - np.array(chances)
            ).prod()
    assert selection.at_rank(boxes, np.array(chances), "left", rank) == pytest.approx(expected)
