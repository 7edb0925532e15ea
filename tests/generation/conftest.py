import pytest

from crec_jax.generation import parsing, pipeline
from crec_jax.generation.attributes import find_attributes
from crec_jax.generation.edits import Expression
from crec_jax.generation.settings import GenerationSettings
from input_pipeline.records import Record
from input_pipeline.sources.photos import CocoPhoto
from input_pipeline.text import split_words


def _record(text, box=(10, 10, 60, 90), photo=1, split="train"):
    return Record(CocoPhoto(photo, None), split_words(text), box, split)


@pytest.fixture(scope="session")
def record():
    return _record


@pytest.fixture(scope="session")
def expression():
    def make(*args, **kwargs):
        made = _record(*args, **kwargs)
        return Expression(made, find_attributes(made.query, parsing.parse([made.query])[0]))

    return make


@pytest.fixture(scope="session")
def generate():
    def run(records, instances=None, **settings):
        return pipeline.generate(records, GenerationSettings(**settings), instances)

    return run
