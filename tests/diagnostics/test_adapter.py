import json
import re
import shutil

import jax
import numpy as np
import pytest

from crec_jax.config import load_config
from crec_jax.diagnostics.lvlm.adapter import load_adapter
from crec_jax.diagnostics.lvlm.inputs import PairBatches
from crec_jax.diagnostics.lvlm.smolvlm_host import SmolVlmHost
from crec_jax.diagnostics.suite import Pair, Side, write_suite
from crec_jax.errors import InputError
from crec_jax.main import main
from crec_jax.pretrained.hub import HubModel
from crec_jax.training.loop import train_and_evaluate
from crec_jax.workdir.checkpoints import Checkpoints
from crec_jax.workdir.run import Workdir
from input_pipeline.loader import Layout
from input_pipeline.sources.scenes import make_scene
from tests import lvlm

pytest.importorskip("torch", reason="writes the tiny LVLM")

FIRST, SECOND = make_scene("first"), make_scene("second")
PAIRS = [
    Pair(
        "1",
        "attribute",
        "mined",
        (
            Side(FIRST, "What color", "red", sentence="the bus is red"),
            Side(SECOND, "What color", "blue"),
        ),
    ),
    Pair(
        "2",
        "negation",
        "prompt",
        (Side(FIRST, "Is the bus", "Yes"), Side(FIRST, "Is there not", "No", sentence="No bus")),
    ),
]
STEPS = 30


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    lvlm.save(folder / "model")
    write_suite(folder / "suite.jsonl", PAIRS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CREC_CACHE", str(folder / "cache"))
        yield folder


def train(folder, workdir, *overrides, suite="suite.jsonl"):
    settings = [
        f"lvlm.model={folder / 'model'}",
        "lvlm.layer=1",
        "binding.iterations=1",
        "binding.hidden=16",
        "binding.width=8",
        "binding.invariance_weight=0.2",
        "binding.change_weight=0.3",
        "optimizer.learning_rate=0.02",
        "optimizer.ema_decay=0",
        "train.batch_size=4",
        "train.log_every=1",
        f"train.num_steps={STEPS}",
        *overrides,
    ]
    flags = [f"--config.{setting}" for setting in settings]
    data = [f"--annotations={folder / suite}"] if suite else []
    return main(["train", "--config=configs/crec.py:lvlm", f"--workdir={workdir}", *data, *flags])


def metrics(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def workdir(folder):
    assert train(folder, folder / "run") == 0
    return folder / "run"


@pytest.fixture(scope="module")
def model(folder):
    return SmolVlmHost(HubModel(str(folder / "model")))


def whole_model_loss(model, adapter):
    """Through every layer in one pass, as `diagnose` runs the model, with nothing cached."""
    sides = [side for pair in PAIRS for side in pair.sides]
    questions = [model.question_ids(side.prompt) for side in sides]
    answers = [model.answer_ids(text) for text in ("the bus is red", "Blue.", "Yes.", "No bus")]
    visual = np.stack([model.visual_tokens(side.photo.load()) for side in sides])
    ids = model.pad([q + a for q, a in zip(questions, answers, strict=True)])

    @jax.jit
    def log_shares(params, adapter):
        states = model.suffix_states(params, visual, ids, adapter)
        return jax.nn.log_softmax(model.decoder.logits(params, states))

    rows = np.asarray(log_shares(model.params, adapter))
    return -np.mean(
        [
            row[len(question) - 1 + place, token]
            for row, question, answer in zip(rows, questions, answers, strict=True)
            for place, token in enumerate(answer)
        ]
    )


def test_the_first_loss_is_the_frozen_models_own(workdir, model):
    assert metrics(workdir)[0]["loss_answer"] == pytest.approx(whole_model_loss(model, None), 1e-4)


def test_training_lowers_the_loss_and_meets_the_regularisers(workdir):
    first, *_, last = metrics(workdir)
    assert last["step"] == STEPS
    assert last["loss_answer"] < 0.8 * first["loss_answer"]
    assert last["loss_change"] < first["loss_change"]
    weighted = first["loss_answer"] + 0.2 * first["loss_invariance"] + 0.3 * first["loss_change"]
    assert first["loss"] == pytest.approx(weighted, 1e-5)


def test_a_run_goes_on_from_the_weights_that_the_whole_model_loads(
    folder, workdir, model, tmp_path
):
    name, adapter = load_adapter(workdir)
    assert name == str(folder / "model")
    expected = pytest.approx(whole_model_loss(model, adapter), 1e-4)

    longer = shutil.copytree(workdir, tmp_path / "longer")
    assert train(folder, longer, f"train.num_steps={STEPS + 1}") == 0
    assert [row["step"] for row in metrics(longer)] == list(range(1, STEPS + 2))
    assert metrics(longer)[-1]["loss_answer"] == expected

    assert train(folder, tmp_path / "child", f"init_from={workdir}", "train.num_steps=1") == 0
    assert metrics(tmp_path / "child")[0]["loss_answer"] == expected


def test_the_report_shows_each_photos_own_slots(folder, workdir, tmp_path):
    flags = [f"--model={workdir}", f"--pairs={folder / 'suite.jsonl'}", f"--output={tmp_path}"]
    assert main(["diagnose", *flags, "--max_new_tokens=1"]) == 0
    page = (tmp_path / "report.html").read_text()
    pictures = re.findall(r'<img src="([^"]+)" alt="Slots', page)
    assert (len(pictures), len(set(pictures))) == (4, 2)


def test_the_workdir_holds_the_module_alone(workdir):
    arrays = Checkpoints(workdir / "checkpoints").newest().arrays
    assert "frozen" not in arrays
    assert "params/slots/start" in arrays["params"]


def test_the_workdir_lists_the_photos_of_both_sides(workdir):
    assert Workdir(workdir).read_training_photos() == {"first", "second"}


def test_two_hosts_share_the_batch_of_one(workdir, model):
    whole = PairBatches(model, 1, PAIRS, Layout(2), 0)(3)
    halves = [PairBatches(model, 1, PAIRS, Layout(2, 1, host, 2), 0)(3) for host in range(2)]
    for together, *apart in zip(*map(jax.tree.leaves, (whole, *halves)), strict=True):
        np.testing.assert_array_equal(together, np.concatenate(apart, 1))
    assert sorted(whole.edited[0]) == [-1, 1]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lvlm.layer=3", "has layers 0 to 2"),
        ("lvlm.image_side=224", "only BLIP's can be changed"),
        ("lvlm.model=/no/such/model", "Can't get the model"),
        ("train.queries_per_photo=4", "it must be 2"),
        ("binding.kind=none", "nothing to train"),
        ("binding.kind=plain", "need the three streams"),
    ],
)
def test_a_faulty_config_is_refused_before_anything_is_written(
    folder, tmp_path, capsys, override, message
):
    assert train(folder, tmp_path / "run", override) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_faulty_data_is_refused(folder, workdir, tmp_path, capsys):
    essay = Side(FIRST, "Is the bus", "No", sentence="not " * 300)
    write_suite(folder / "long.jsonl", [Pair("9", "negation", "mined", (essay, PAIRS[0].sides[1]))])
    for target, suite, message in [
        (tmp_path / "run", None, "--annotations"),
        (tmp_path / "run", "long.jsonl", "The pair 9 has"),
        (workdir, "long.jsonl", "other rows"),
    ]:
        assert train(folder, target, suite=suite) == 1
        assert message in capsys.readouterr().err


def test_another_module_is_neither_resumed_nor_inherited(folder, workdir, tmp_path, capsys):
    assert train(folder, workdir, "binding.slots=3") == 1
    assert "binding.slots: 7 there, 3 now" in capsys.readouterr().err
    assert train(folder, tmp_path / "run", "binding.slots=3", f"init_from={workdir}") == 1
    assert "names another module" in capsys.readouterr().err


def test_a_base_model_that_has_changed_is_refused(folder, workdir, capsys):
    file = folder / "model/model.safetensors"
    whole = file.read_bytes()
    file.write_bytes(whole[:-4] + bytes([whole[-4] ^ 1]) + whole[-3:])
    try:
        with pytest.raises(InputError, match="have changed"):
            load_adapter(workdir)
        assert train(folder, workdir) == 1
        assert "have changed" in capsys.readouterr().err
    finally:
        file.write_bytes(whole)


def test_a_run_without_a_pin_still_opens(workdir, tmp_path):
    copy = Workdir(shutil.copytree(workdir, tmp_path / "copy"))
    run = copy.read_run()
    copy.write_run(run._replace(base_revision="", photos_fingerprint=""))
    assert train_and_evaluate(run.config, copy.path) == {}
    assert load_adapter(copy.path)[0] == run.config.lvlm.model


def test_commands_that_need_boxes_point_to_diagnose(workdir, tmp_path, capsys):
    assert main(["evaluate", f"--workdir={workdir}", f"--output={tmp_path}"]) == 1
    assert "diagnose --model" in capsys.readouterr().err


def test_the_preset_has_the_papers_sizes():
    binding = load_config("configs/crec.py:lvlm").binding
    assert (binding.kind, binding.slots, binding.iterations, binding.hidden) == ("full", 7, 3, 512)
