from launch import borrow_phrases


def test_a_photo_borrows_new_plain_phrases_from_the_most_similar_photos(monkeypatch):
    monkeypatch.setattr(borrow_phrases, "MIN_WORD_COUNT", 1)
    pool = {
        "own": ["the secret zebra", "left zebra"],
        "street": ["red bus", "parked bus"],
        "savanna": ["left zebra", "baby zebra", "two zebras", "zebra without stripes"],
    }
    own = {"own": ["left zebra"]}
    assert borrow_phrases.borrow(own, pool, 1) == {"own": ["baby zebra"]}
    assert sorted(borrow_phrases.borrow(own, pool, 9)["own"]) == [
        "baby zebra",
        *sorted(pool["street"]),
    ]
