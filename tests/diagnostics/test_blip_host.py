"""An adapter in BLIP's question encoder, against transformers with the same update hooked in."""

import contextlib
import json
import sys

import numpy as np
import pytest
import torch

from crec_jax.commands.model_under_test import load_model_under_test
from crec_jax.diagnostics import attribution
from crec_jax.diagnostics.lvlm.adapter import load_adapter
from crec_jax.diagnostics.suite import Pair, Side, write_suite
from crec_jax.errors import InputError
from crec_jax.main import main
from input_pipeline.sources.scenes import make_scene
from launch import transbind_tables
from tests import lvlm

SIDE, LAYER, STEPS = 32, 1, 30
SETTINGS = [
    f"lvlm.layer={LAYER}",
    f"lvlm.image_side={SIDE}",
    "binding.iterations=1",
    "binding.hidden=16",
    "binding.width=8",
    "optimizer.learning_rate=0.02",
    "optimizer.ema_decay=0",
    "train.batch_size=4",
    "train.log_every=1",
]


def pairs_on(*names):
    first, second = map(make_scene, names)
    box = ((0, 0, 20, 20),)
    counted = Side(first, "is there a dog?", "two"), Side(second, "is there a dog?", "red cat")
    asked = Side(first, "is a cat red?", "yes", region=box), Side(first, "is no cat red red?", "no")
    return [Pair("1", "quantifier", "mined", counted), Pair("2", "negation", "prompt", asked)]


PAIRS = pairs_on("first", "second")
SIDES = [side for pair in PAIRS for side in pair.sides]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blip_host")
    write_suite(folder / "suite.jsonl", PAIRS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CREC_CACHE", str(folder / "cache"))
        yield folder


@pytest.fixture(scope="module")
def reference(folder):
    return lvlm.save_blip(folder / "model")


def train(folder, steps):
    settings = [*SETTINGS, f"lvlm.model={folder / 'model'}", f"train.num_steps={steps}"]
    flags = [f"--annotations={folder / 'suite.jsonl'}", *(f"--config.{x}" for x in settings)]
    assert main(["--config=configs/crec.py:lvlm", f"--workdir={folder / 'run'}", *flags]) == 0
    lines = (folder / "run/metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["loss_answer"] for line in lines]


@pytest.fixture(scope="module")
def losses(folder, reference):
    return train(folder, STEPS)


@contextlib.contextmanager
def hooked(model, adapter, image):
    """Adds the adapter's update to the input of its layer, and gives the image's tokens."""
    pixels = lvlm.blip_pixels(image, SIDE)
    visual = model.vision_model(pixels, interpolate_pos_encoding=True)[0].detach()

    def add(_, inputs):
        update = adapter.change(inputs[0].detach().numpy(), visual.numpy()) if adapter else 0.0
        return inputs[0] + torch.tensor(np.array(update)), *inputs[1:]

    with model.text_encoder.encoder.layer[LAYER].register_forward_pre_hook(add):
        yield visual


def reference_logits(reference, adapter, side, answer):
    model, tokenizer = reference
    question = tokenizer(side.prompt, return_tensors="pt").input_ids
    with hooked(model, adapter, side.photo.load()) as visual:
        encoded = model.text_encoder(question, encoder_hidden_states=visual)[0]
    ids = torch.tensor([[lvlm.BLIP_WORDS.index(word) for word in ["[DEC]", *answer]]])
    return model.text_decoder(ids, encoder_hidden_states=encoded).logits[0].detach()


def reference_loss(reference, adapter):
    answers = [["2"], ["red", "cat"], ["yes"], ["no"]]
    logits = [reference_logits(reference, adapter, *x) for x in zip(SIDES, answers, strict=True)]
    targets = [lvlm.BLIP_WORDS.index(word) for answer in answers for word in [*answer, "[SEP]"]]
    return torch.nn.functional.cross_entropy(torch.cat(logits), torch.tensor(targets)).item()


def test_the_loss_is_that_of_transformers_before_and_after_training(folder, reference, losses):
    assert losses[0] == pytest.approx(reference_loss(reference, None), 1e-4)
    trained = reference_loss(reference, load_adapter(folder / "run")[1])
    assert trained < 0.9 * losses[0]
    assert train(folder, STEPS + 1)[-1] == pytest.approx(trained, 1e-4)


@pytest.mark.parametrize("name", ["model", "run"])
def test_the_answers_and_the_probe_are_those_of_transformers(folder, reference, losses, name):
    adapter = load_adapter(folder / "run")[1] if name == "run" else None
    side = 0 if adapter else SIDE
    model = load_model_under_test(str(folder / name), "auto", "float32", 3, side)[0].model
    assert model.identity.startswith("flax")

    def greedy(side):
        words = []
        while len(words) < 3 and "[SEP]" not in words:
            words += [
                lvlm.BLIP_WORDS[reference_logits(reference, adapter, side, words)[-1].argmax()]
            ]
        return reference[1].decode(
            list(map(lvlm.BLIP_WORDS.index, words)), skip_special_tokens=True
        )

    images, prompts = [side.photo.load() for side in SIDES], [side.prompt for side in SIDES]
    assert model.answer(images, prompts, 3) == list(map(greedy, SIDES))

    probe = model.probe(images[2], prompts[2], "yes", [(0, 3)])
    share = reference_logits(reference, adapter, SIDES[2], [])[0].softmax(0)[5]
    scores = probe.evaluate([probe.layers[0].values])[0]
    assert scores == pytest.approx([share.logit().item(), 0], abs=1e-3)
    assert len(probe.regions) == 1 + (SIDE // 8) ** 2
    assert attribution.integrated_gradients(probe).error[0] <= attribution.TOLERANCE


def test_answering_keeps_its_states_within_the_caches_limit(
    folder, reference, tmp_path, monkeypatch
):
    monkeypatch.setenv("CREC_CACHE", str(tmp_path))
    monkeypatch.setenv("CREC_CACHE_GB", "0.000001")
    model = load_model_under_test(str(folder / "model"), "auto", "float32", 3, SIDE)[0].model
    for name in "abcdef":
        model.answer([make_scene(name).load()], ["is a cat red?"], 1)
    states = list(tmp_path.glob("decoder-states*/*.safetensors"))
    assert len(states) == 2  # Those of the last image and of its question.


def test_a_question_beyond_the_position_table_is_refused(folder, reference):
    model = load_model_under_test(str(folder / "model"), "auto", "float32", 3)[0].model
    with pytest.raises(InputError, match="602 tokens; BLIP reads at most 512"):
        model.answer([SIDES[0].photo.load()], ["a " * 600], 1)


def test_the_trial_prints_its_tables_and_refuses_shared_photos(
    folder, reference, tmp_path, monkeypatch, capsys
):
    def run(test):
        flags = [f"--train={folder / 'suite.jsonl'}", f"--test={test}", f"--output={tmp_path}"]
        flags += [f"--train_images={folder}", f"--test_images={folder}", "--seeds=1", "--set"]
        flags += [*SETTINGS, f"lvlm.model={folder / 'model'}", f"train.num_steps={STEPS}"]
        monkeypatch.setattr(sys, "argv", ["transbind_tables", *flags])
        transbind_tables.main()
        return capsys.readouterr().out

    monkeypatch.setattr(transbind_tables, "ARMS", {"Plain adapter": ["binding.kind=plain"]})
    write_suite(tmp_path / "test.jsonl", pairs_on("third", "fourth"))
    printed = run(tmp_path / "test.jsonl")
    results = json.loads((tmp_path / "plain_adapter_0_test/results.json").read_text())
    row = next(line for line in printed.splitlines() if line.startswith("| Plain adapter |"))
    assert float(row.split("|")[4]) == results["all"]["pair_accuracy"]
    assert run(tmp_path / "test.jsonl") == printed
    with pytest.raises(SystemExit):
        run(folder / "suite.jsonl")
    assert "2 test photos are also training photos" in capsys.readouterr().err
