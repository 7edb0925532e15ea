"""Runs the examples of docs/extending.md, each in the place where that page puts it."""

import importlib
import inspect
import json
import pathlib
import re
import sys
import textwrap

import numpy as np
import pytest
from PIL import Image

from crec_jax import config as configs
from crec_jax.config import load_config
from crec_jax.errors import InputError
from crec_jax.models import backbones, fusions, losses
from crec_jax.predict.loading import TrainedModel
from crec_jax.training import box_task, optimizer, step
from crec_jax.training.loop import train_and_evaluate
from crec_jax.workdir.checkpoints import Checkpoints
from crec_jax.workdir.run import Workdir
from input_pipeline.sources import layouts, read_annotations
from tests import processes, tiny


def examples(page):
    text = (pathlib.Path(__file__).parents[2] / "docs" / page).read_text()
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


CONFIG, BACKBONE, LOSS, TERM, OPTIMIZER, LOGGER, LAYOUT = examples("extending.md")
_, FUSION = examples("tutorial_variant.md")


def run_in(module, code, name, monkeypatch):
    scope = vars(module) | {"OPTIMIZERS": dict(optimizer.OPTIMIZERS)}
    exec(code, scope)
    monkeypatch.setattr(module, name, scope[name], raising=False)


def test_a_new_fusion_backbone_loss_and_optimizer_train_and_resume(tmp_path, monkeypatch):
    for package, name, code in (backbones, "patches", BACKBONE), (fusions, "product", FUSION):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.py").write_text(code)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path / name)])
    run_in(losses, LOSS, "attention_entropy", monkeypatch)
    end = "    return terms\n"
    source = inspect.getsource(step._loss_terms).replace(end, textwrap.indent(TERM, "    ") + end)
    run_in(step, source, "_loss_terms", monkeypatch)
    run_in(optimizer, OPTIMIZER, "OPTIMIZERS", monkeypatch)
    monkeypatch.setattr(box_task, "evaluate", lambda *args, **kwargs: {})
    config = tiny.config("model.backbone=patches", "optimizer.name=lion", "data.holdout=0")
    config.model.fusion = "product"

    train_and_evaluate(config, run := tmp_path / "run")
    rows = processes.metrics(run)
    others = sum(rows[-1][f"loss_{name}"] for name in ("counterfactual", "contrastive", "word"))
    extra = rows[-1]["loss"] - rows[-1]["loss_box"] - 2 * others
    np.testing.assert_allclose(extra, 0.1 * rows[-1]["loss_entropy"], rtol=1e-3)
    assert 0 < rows[-1]["loss_entropy"] < np.log(4) + 1e-5  # Four cells, at stride 8.
    assert TrainedModel.load(run).weights["params/backbone/Conv_1/kernel"].shape == (8, 8, 3, 8)
    stored = Checkpoints(run / "checkpoints").newest().arrays["opt_state"]
    assert not any("/nu/" in key for key in stored)  # Lion keeps one moment.

    train_and_evaluate(config, again := processes.rewound(run, tmp_path / "again", 6))
    assert processes.metrics(again) == rows
    del sys.modules[f"{backbones.__name__}.patches"], sys.modules[f"{fusions.__name__}.product"]

    (tmp_path / "product/product.py").unlink()
    importlib.invalidate_caches()
    with pytest.raises(InputError, match=r"'product'.* needs its file in crec_jax/models/fusions"):
        TrainedModel.load(run)


def test_every_logged_row_reaches_weights_and_biases(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    config = tiny.config()
    monkeypatch.setattr(configs, "load_config", lambda name: config)
    exec(LOGGER + "    summary = dict(run.summary)\nwandb.teardown()", scope := {})
    last = json.loads((tmp_path / "runs/logged/metrics.jsonl").read_text().splitlines()[-1])
    assert scope["summary"]["_step"] == last["step"] == 8
    assert [scope["summary"][x] for x in ("loss", "holdout_acc_cf")] == [
        last[x] for x in ("loss", "holdout_acc_cf")
    ]
    assert list(tmp_path.glob("wandb/offline-run-*/*.wandb"))


def test_an_earlier_run_reads_a_new_key_as_switched_off(tiny_workdir, monkeypatch):
    def with_new_keys(*arguments, load=configs.load_packaged):
        config = load(*arguments).unlock()
        config.loss.update(entropy_weight=0.1, is_focal=True)
        return config.lock()

    monkeypatch.setattr(configs, "load_packaged", with_new_keys)
    assert configs.with_defaults(tiny.config()).loss.entropy_weight == 0.1
    loss = Workdir(tiny_workdir).read_run().config.loss
    assert (loss.entropy_weight, loss.is_focal, loss.temperature) == (0, False, 0.2)


def test_a_config_file_changes_only_its_own_keys(tmp_path):
    (tmp_path / "mine.py").write_text(CONFIG)
    expected = load_config("configs/crec.py:small", ["model.width=64", "train.batch_size=32"])
    assert load_config(str(tmp_path / "mine.py")).to_dict() == expected.to_dict()


def test_a_new_layout_is_read(tmp_path, monkeypatch):
    run_in(layouts, LAYOUT, "LAYOUTS", monkeypatch)
    Image.new("RGB", (40, 30)).save(tmp_path / "a.png")
    row = {"shot": "a.png", "remark": "red ball", "rect": [5, 6, 10, 20]}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row) + "\n")
    (record,) = read_annotations([tmp_path / "rows.jsonl"])
    assert (record.query, record.box) == (("red", "ball"), (5, 6, 15, 26))
