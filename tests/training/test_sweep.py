"""From a sweep to the paper's tables, and what a run records for them and for TensorBoard."""

import csv
import json
import shutil
import struct

import jax
import numpy as np
import pytest
from matplotlib.axes import Axes
from PIL import Image
from tensorboardX.proto.event_pb2 import Event

from crec_jax import __version__
from crec_jax.config import apply_overrides, load_config, load_sweep
from crec_jax.main import main
from crec_jax.training import loop
from crec_jax.training.plan import plan_run
from crec_jax.workdir import code
from crec_jax.workdir.run import Workdir
from tests import processes, tiny

KEY = "model.alpha_counterfactual"


def sweep(folder, *flags, values=f"{KEY}=0.25,1"):
    return main(["sweep", f"--sweep={values}", f"--workdir={folder}", *tiny.FLAGS, *flags])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    assert sweep(folder) == 0
    assert sweep(folder, "--seeds=2", "--only=1") == 0
    return sorted(folder.iterdir())


def compare(capsys, *words):
    capsys.readouterr()
    assert main(["compare", *map(str, words)]) == 0
    return capsys.readouterr().out


def test_a_run_of_a_sweep_is_the_run_that_train_gives(runs, tiny_workdir):
    names = [f"00_{KEY}=0.25,seed=0", f"00_{KEY}=0.25,seed=1", f"01_{KEY}=1,seed=0"]
    assert [run.name for run in runs] == names
    first, *others = map(processes.metrics, runs)
    assert first == processes.metrics(tiny_workdir)
    assert first not in others


def test_compare_reads_the_papers_protocol_and_labels_rows_by_their_keys(runs, capsys):
    metric = "edited_word_given.acc_cf"
    printed = compare(capsys, runs[0], runs[2], f"--metric={metric}", "--format=csv")
    rows = [row for row in csv.DictReader(printed.splitlines()) if row["kind"] == "run"]
    assert [row["name"] for row in rows] == [f"{KEY}=0.25", f"{KEY}=1.0"]
    stored = [json.loads((run / "results.json").read_text())["val"] for run in runs[::2]]
    wanted = [x["edited_word_given"]["acc_cf"] for x in stored]
    assert [float(row[metric]) for row in rows] == pytest.approx(wanted, abs=0.01)


def test_splits_become_columns_and_the_plot_is_drawn(runs, capsys, tmp_path):
    flags = ["--splits_as_columns", "--metric=acc_box", f"--plot={tmp_path / 'figure.png'}"]
    header = compare(capsys, *runs[::2], *flags, "--format=markdown").splitlines()[0]
    assert header == "|  | val (20 rows): Acc-Box |"
    assert Image.open(tmp_path / "figure.png").size == (675, 510)
    assert main(["compare", *map(str, runs[:2]), f"--plot={tmp_path / 'seeds.png'}"]) == 1
    assert "differ in one numeric config key" in capsys.readouterr().err


def test_runs_of_different_code_are_not_seeds_of_one_experiment(runs, capsys, tmp_path):
    def kinds(*folders):
        printed = compare(capsys, *folders, "--format=csv")
        return {row["kind"] for row in csv.DictReader(printed.splitlines())}

    assert "mean" in kinds(*runs[:2])
    (recorded,) = Workdir(runs[1]).read_run().code
    assert recorded["version"] == __version__
    edited = shutil.copytree(runs[1], tmp_path / "edited")
    for file in (edited / "config.json", edited / "results.json"):
        file.write_text(file.read_text().replace(recorded["source"], "0" * 16))
    assert "mean" not in kinds(runs[0], edited)


def test_a_run_that_an_earlier_release_began_is_not_only_todays(tiny_workdir, tmp_path):
    stopped = processes.rewound(tiny_workdir, tmp_path / "stopped", 6)
    stored = json.loads((stopped / "config.json").read_text())
    (stopped / "config.json").write_text(json.dumps(stored | {"code": []}))
    first, second = plan_run(tiny.config(), Workdir(stopped)).run.code
    assert first["source"] != second["source"] == stored["code"][0]["source"]


def test_only_the_files_that_a_run_uses_identify_its_code(tmp_path, monkeypatch):
    def source(fusion):
        return code.this_code.__wrapped__(fusion, "cspdarknet")["source"]

    models = shutil.copytree(code._ROOT / "crec_jax/models", tmp_path / "crec_jax/models")
    monkeypatch.setattr(code, "_ROOT", tmp_path)
    before = source("parallel")
    (models / "fusions/mine.py").write_text("from crec_jax.models.fusions.parallel import build")
    (models / ".#neck.py").symlink_to("an editor's lock")
    assert source("parallel") == before
    mine = source("mine")
    (models / "fusions/parallel.py").write_text("build = None")
    assert len({before, mine, source("parallel"), source("mine")}) == 4


def test_a_further_value_trains_no_finished_run_again(runs, monkeypatch):
    trained = []
    monkeypatch.setattr(loop, "train_and_evaluate", lambda _, workdir: trained.append(workdir))
    monkeypatch.setattr(jax, "clear_caches", lambda: trained.append("cleared"))
    assert sweep(runs[0].parent, "--only=1", values=f"{KEY}=0,0.25,1") == 0
    assert trained == [str(runs[0]), "cleared"]


def test_the_plot_draws_auroc_in_percent_beside_the_accuracies(runs, capsys, tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(Axes, "errorbar", lambda _, x, y, *__, **___: drawn.append(list(y)))
    compare(capsys, *runs[::2], "--metric=auroc", f"--plot={tmp_path / 'figure.png'}")
    stored = [json.loads((run / "results.json").read_text())["val"] for run in runs[::2]]
    assert drawn == [pytest.approx([100 * x["auroc"] for x in stored])]


def test_new_values_of_the_swept_keys_give_the_same_program(tmp_path):
    def program(*overrides):
        plan = plan_run(tiny.config(*overrides), Workdir(tmp_path))
        batches = plan.task.batches(plan.run)
        step = loop.make_train_step(plan.task.loss_fn, plan.run.config)
        state = jax.tree.map(np.asarray, loop._first_state(plan, batches))
        return step.func.lower(*step.args, state, batches(0), np.int32([4, 4]), None).as_text()

    swept = ["loss.temperature=0.5", "model.alpha_box=0.5", f"{KEY}=0", "optimizer.learning_rate=1"]
    assert program(*swept) == program() != program("optimizer.beta1=0.5")


@pytest.mark.parametrize("name", ["table7", "table8", "table9", "figure5"])
def test_the_papers_sweeps_start_from_its_setting(name):
    configs = []
    for changes in load_sweep("configs/crec.py:refcoco", name):
        apply_overrides(config := load_config("configs/crec.py:refcoco"), changes)
        configs.append(str(config))
    assert configs[0] == str(load_config("configs/crec.py:refcoco"))
    assert len(set(configs)) == len(configs) >= 4


@pytest.mark.parametrize(
    ("values", "flags", "message"),
    [
        ("table10", [], "choose from table7"),
        ("loss.temperature=0.2,-1", [], "loss.temperature"),
        ("model.fusion=parallel,serial", [], "choose from attribute_first"),
        ("train.batch_size=16,15", [], "doesn't divide"),
        ("seed=0,1", ["--only=2"], "runs 0 to 1"),
        ("table7", ["--sweep=table8"], "given twice"),
    ],
)
def test_a_faulty_sweep_is_refused_before_any_run(tmp_path, capsys, values, flags, message):
    assert sweep(tmp_path / "sweep", *flags, values=values) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "sweep").exists()


def test_tensorboard_gets_grouped_scalars_the_config_and_each_checkpoints_picture(tiny_workdir):
    values = []
    for file in tiny_workdir.rglob("events.out.*"):
        data = file.read_bytes()
        while data:  # A record is its length, a checksum, the event and another checksum.
            end = 12 + struct.unpack("<Q", data[:8])[0]
            event, data = Event.FromString(data[12:end]), data[end + 4 :]
            values += [(x.WhichOneof("value"), event.step, x) for x in event.summary.value]
    groups = {x.tag.split("/")[0] for kind, _, x in values if kind == "simple_value"}
    assert groups == {"loss", "holdout", "optimizer", "speed"}
    assert sorted(step for kind, step, _ in values if kind == "image") == [3, 4, 6, 8]
    (config,) = (x.tensor.string_val[0] for kind, _, x in values if kind == "tensor")
    assert b"num_steps: 8" in config
