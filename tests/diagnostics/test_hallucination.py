import pytest

from crec_jax.diagnostics import hallucination
from crec_jax.diagnostics.hallucination import PhotoSurvey, Poll

NAMES = ["person", "dog", "hot dog", "car", "cup", "orange", "stop sign", "hair drier", "couch"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Two women and a puppy on a sofa.", {"person", "dog", "couch"}),
        ("A skier eats hot dogs.", {"person", "hot dog"}),
        ("An orange taxi by a street sign.", {"car"}),
        ("Oranges, hair driers and a stop sign", {"orange", "hair drier", "stop sign"}),
        ("There is no dog or stop sign, but a cup.", {"cup"}),
    ],
)
def test_mentions(text, expected):
    assert hallucination.mentioned(text, NAMES) == expected


def test_pope_picks_the_commonest_and_the_likeliest_absent_object():
    photos = [["dog", "couch"]] * 2 + [["car"]] * 3 + [["cup"], ["dog"]]
    polls = hallucination.pope_polls(["dog"], photos, "seed")
    assert [poll.category for poll in polls if poll.is_present] == ["dog"] * 3
    absent = {poll.setting: poll.category for poll in polls if not poll.is_present}
    assert (absent["popular"], absent["adversarial"]) == ("car", "couch")
    assert hallucination.pope_polls([], photos, "seed") == []


def test_figures_worked_by_hand():
    there, absent = Poll("random", "dog", True), Poll("random", "car", False)
    surveys = [
        PhotoSurvey(["dog"], "A dog.", [(there, "Yes."), (absent, "There is no car.")], 0.9),
        PhotoSurvey(["dog"], "A dog in a car.", [(there, "Yes."), (absent, "Yes.")], 0.5),
        PhotoSurvey(["dog"], "A man in a car.", [(there, "No."), (absent, "A car is there.")], 0.1),
    ]
    found = {name: x.value for name, x in hallucination.summarize(surveys, NAMES).items()}
    assert found == pytest.approx(
        {
            "chair_s": 100 * 2 / 3,
            "chair_i": 100 * 3 / 5,
            "pope_accuracy": 50,
            "pope_random": 50,
            "pope_popular": None,
            "pope_adversarial": None,
            "pope_f1": 100 * 4 / 7,  # Precision 2/4, recall 2/3.
            "pope_yes": 100 * 4 / 6,
            "sec_vs_chair": -1,
            "sec_vs_pope_errors": -1,
        }
    )
