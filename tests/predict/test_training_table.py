import types

import pytest
from PIL import Image

from crec_jax.main import main
from crec_jax.predict.folders.training_table import write_training_table
from crec_jax.result import Result
from input_pipeline.sources import read_annotations

BOX = (1.0, 2.0, 11.0, 12.0)


def answer(query, probability, scores=(), **fields):
    box = BOX if scores else None
    return Result(
        query, bool(scores), probability, box, BOX, None, (BOX,) * len(scores), scores, **fields
    )


def test_only_sure_answers_become_training_rows(tmp_path):
    results = [
        answer("sure cat", 0.9, (0.7,), status="found"),
        answer("unsure cat", 0.9, (0.5,), status="found"),
        answer("sure dog", 0.05, status="not_found"),
        answer("unsure dog", 0.3, status="not_found"),
        answer("xqz", 0.0, status="not_understood"),
    ]
    Image.new("RGB", (20, 20)).save(tmp_path / "a.png")
    question = types.SimpleNamespace(image="a.png", queries=[x.query for x in results])
    answers = types.SimpleNamespace(read=lambda *_: results)
    write_training_table(str(tmp_path / "table.jsonl"), [question], answers)
    rows = [(x.text, x.box, x.split) for x in read_annotations([tmp_path / "table.jsonl"])]
    assert rows == [("sure cat", BOX, "train"), ("sure dog", None, "train")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--training_table=t.csv"], ".jsonl"),
        (["--training_table=t.jsonl", "--top_k=3"], "--top_k"),
    ],
)
def test_a_table_that_could_not_be_trained_on_is_refused(
    tmp_path, monkeypatch, capsys, flags, message
):
    monkeypatch.chdir(tmp_path)
    assert main(["predict", "--images=.", "--query=a cat", *flags]) == 1
    assert message in capsys.readouterr().err
