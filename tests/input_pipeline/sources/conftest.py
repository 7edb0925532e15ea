"""One small data set, that each format's test spells in its own way."""

import json
import socket

import pytest
from PIL import Image


@pytest.fixture
def coco_folder(tmp_path):
    """Photo 9 (640 x 200) under its 2014 name, photo 25 (427 x 640) under its 2017 name."""
    folder = tmp_path / "photos"
    folder.mkdir()
    Image.new("RGB", (640, 200), "red").save(folder / "COCO_train2014_000000000009.jpg")
    Image.new("RGB", (427, 640), "blue").save(folder / "000000000025.jpg")
    return folder


@pytest.fixture
def instances():
    return {
        "images": [
            {"id": 9, "width": 640, "height": 200, "file_name": "COCO_train2014_000000000009.jpg"},
            {"id": 25, "width": 427, "height": 640, "file_name": "000000000025.jpg"},
        ],
        "categories": [{"id": 1, "name": "person"}, {"id": 18, "name": "dog"}],
        "annotations": [
            {"id": 71, "image_id": 9, "category_id": 1, "bbox": [103.93, 9.99, 134.22, 177.42]},
            {"id": 72, "image_id": 9, "category_id": 18, "bbox": [400, 50, 240, 150]},
            {"id": 73, "image_id": 25, "category_id": 18, "bbox": [0.5, 333.33, 20.25, 300.01]},
        ],
    }


@pytest.fixture
def references():
    """In REFER's shape."""

    def reference(ref_id, image_id, ann_id, split, *raws):
        sentences = [{"raw": raw, "sent": raw.lower(), "sent_id": i} for i, raw in enumerate(raws)]
        return {
            "ref_id": ref_id,
            "image_id": image_id,
            "ann_id": ann_id,
            "split": split,
            "sentences": sentences,
        }

    return [
        reference(0, 9, 71, "train", "Left man", "man in café"),
        reference(1, 9, 72, "train", "dog"),
        reference(2, 25, 73, "val", "the small dog", "puppy", "Dog, bottom left"),
    ]


@pytest.fixture
def expected():
    """Key, query, corners, split and category of the records that `references` stands for."""
    man, dog, puppy = (
        (103.93, 9.99, 238.15, 187.41),
        (400, 50, 640, 200),
        (0.5, 333.33, 20.75, 633.34),
    )
    return [
        (9, "left man", man, "train", 1),
        (9, "man in cafe", man, "train", 1),
        (9, "dog", dog, "train", 18),
        (25, "the small dog", puppy, "val", 18),
        (25, "puppy", puppy, "val", 18),
        (25, "dog bottom left", puppy, "val", 18),
    ]


@pytest.fixture
def plain():
    """Turns records into tuples like those of `expected`."""
    return lambda records: [
        (r.photo.key, " ".join(r.query), r.box, r.split, r.category_id) for r in records
    ]


@pytest.fixture
def write(tmp_path):
    """Writes bytes, text or a JSON value to a file, and gives its path."""

    def write_file(name, content):
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def offline(monkeypatch):
    """Fails the test if Python so much as looks up a host."""
    attempts = []

    def refuse(*address, **_):
        attempts.append(address)
        raise OSError("no network in this test")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not attempts
