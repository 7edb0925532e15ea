import contextlib
import dataclasses
import itertools
import json
import re
import types
from unittest import mock

import jax
import numpy as np
import pytest

from crec_jax import devices
from crec_jax.benchmark import feeding, photos, run, timing, towers
from crec_jax.benchmark.counting import count_collectives, count_flops
from crec_jax.benchmark.timing import Spread, Stopwatch, Timing
from crec_jax.benchmark.workloads import Work, random_family
from crec_jax.config import load_config
from crec_jax.main import main
from crec_jax.pretrained import owlvit, siglip
from crec_jax.pretrained.hub import HubModel
from tests import tiny


def test_each_round_asks_about_another_photo_of_one_size():
    first, second = photos._photo(0), photos._photo(1)
    assert first.size == second.size == (640, 480)
    assert first != second


def test_flops_are_counted_through_loops_and_gradients():
    def loop(x):
        return jax.lax.scan(lambda y, _: (y @ np.ones((5, 5)), None), x, length=3)[0]

    assert count_flops(jax.make_jaxpr(jax.jit(loop))(np.ones((2, 5))).jaxpr) == 3 * 2 * 2 * 5 * 5


def test_the_papers_backbone_costs_what_the_releases_does():
    model = random_family(load_config("configs/crec.py:refcoco")).model
    image = np.zeros((1, 416, 416, 3), np.float32)
    with devices.assuming(devices.Target("tpu")):  # A CPU's convolutions multiply less.
        jaxpr = jax.make_jaxpr(
            lambda: model.init(jax.random.key(0), method=lambda m: m.backbone(image, False))
        )()
    assert count_flops(jaxpr.jaxpr) / 1e9 == pytest.approx(29.3, abs=0.05)


def test_a_convolutions_flops_are_those_that_xla_counts():
    def gradients(x, kernel):
        return jax.vjp(lambda *a: jax.lax.conv(*a, (2, 2), "VALID"), x, kernel)[1](x[..., ::2, ::2])

    inputs = np.ones((2, 4, 8, 8), np.float32), np.ones((4, 4, 2, 2), np.float32)
    xla = jax.jit(gradients).lower(*inputs).cost_analysis()["flops"]
    # XLA has dropped the forward pass, one of three convolutions of equal cost.
    assert count_flops(jax.make_jaxpr(gradients)(*inputs).jaxpr) == 3 * xla / 2


def test_float32_products_and_chains_of_collectives_are_told_apart():
    def step(x):
        side_by_side = jax.lax.psum((x @ x, x.sum()), "devices")
        narrow = side_by_side[0].astype("bfloat16")
        return jax.jit(lambda y: jax.lax.psum(y @ y @ y, "devices"))(narrow), side_by_side[1]

    jaxpr = jax.make_jaxpr(jax.pmap(step, "devices"))(np.ones((1, 3, 3), np.float32)).jaxpr
    assert (count_flops(jaxpr), count_flops(jaxpr, "float32")) == (162, 54)
    assert count_collectives(jaxpr) == (3, 2, 36 + 4 + 18)


def test_the_figures_of_a_worked_example(monkeypatch):
    """Four devices answer 8 queries with 80 GFLOP in 2 s. Each can multiply at 50 GFLOP/s."""
    stopwatch, workloads = mock.create_autospec(Stopwatch), mock.Mock()
    stopwatch.return_value.time.return_value = Timing(Spread(2, 1, 4), 50e9, 3)
    workloads.return_value.evaluation.return_value = Work(None, 8, 80 * 10**9, 4)
    monkeypatch.setattr(run, "Stopwatch", stopwatch)
    monkeypatch.setattr(run, "Workloads", workloads)
    config = load_config("configs/crec.py:refcoco", ["dtype=bfloat16"])
    (row,) = run.run_benchmark(config, ["evaluate"], 1)["workloads"]
    assert row["queries_per_second"] == {"median": 4, "low": 2, "high": 8}
    expected = {"product_gflops_per_second": 50, "gflop_per_query": 10, "share_of_product": 0.2}
    assert {name: row[name] for name in expected} == pytest.approx(expected)
    stopwatch.assert_called_once_with(1, np.dtype("bfloat16"))


def test_the_reference_product_has_the_workloads_dtype(monkeypatch):
    monkeypatch.setattr(timing, "_CPU_PRODUCTS", (8, 2))
    monkeypatch.setattr(timing, "_ACCELERATOR_PRODUCTS", (8, 2))
    monkeypatch.setattr(timing, "seconds_of", lambda _: 0.5)
    stopwatch = Stopwatch(1, "bfloat16")
    assert stopwatch.matrix.dtype == "bfloat16"
    assert stopwatch.time(None).product_flops_per_second == 2 * 2 * 8**3 / 0.5


def test_a_slow_loader_shows_although_it_starts_with_batches_in_hand(monkeypatch):
    """On a simulated clock, 16 batches are ready at once, and the others come every 4 s."""
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)

    def stream():
        for index in itertools.count(-15):
            clock.now = max(clock.now, 4 * index)
            yield index

    def take_steps(batches):
        for _ in batches:
            clock.now += 1

    monkeypatch.setattr(feeding, "time", clock)
    monkeypatch.setattr(feeding.loader, "stream", lambda *_: contextlib.nullcontext(stream()))
    found = feeding.measure_feeding(feeding.Feed(take_steps, None, 2, 32, 1), 3)
    assert found["queries_per_second"]["median"] == found["loader_queries_per_second"] == 32 / 4
    assert found["data_wait"] == pytest.approx(3 / 4, abs=0.01)


def test_the_timed_towers_are_as_large_as_the_shipped_models():
    config = load_config("configs/crec.py:photos").photos
    assert owlvit.load_detector(HubModel.named(config.owlvit))[0] == towers.DETECTOR
    assert siglip.load_image_tower(HubModel.named(config.siglip))[0] == towers.EMBEDDER


def test_the_towers_are_timed_at_each_batch_size(monkeypatch, capsys):
    shape = dataclasses.replace(towers.DETECTOR.shape, num_layers=0, width=12)
    monkeypatch.setattr(towers, "DETECTOR", towers.DETECTOR.clone(shape=shape))
    monkeypatch.setattr(towers, "EMBEDDER", towers.EMBEDDER.clone(shape=shape))
    monkeypatch.setattr(towers, "BATCH_SIZES", (1, 2))
    monkeypatch.setattr(towers, "seconds_of", lambda _: 0.5)
    assert main(["benchmark", "--only=towers", "--repeats=1"]) == 0
    rows = re.findall(r"(\w+), (\d+) px, \w+ +(\d) +(\S+)", capsys.readouterr().out)
    assert rows == [
        (*tower, *size)
        for tower in [("owlvit", "704"), ("siglip", "224")]
        for size in [("1", "2.0"), ("2", "4.0")]
    ]


def test_the_command_times_the_real_work(tmp_path, capsys):
    output = tmp_path / "benchmark.json"
    parts = [f"--only={name}" for name in ("single_query", "evaluate", "train")]
    flags = ["--config=configs/crec.py", *tiny.FLAGS, "--config.train.queries_per_photo=8"]
    assert main(["benchmark", *flags, *parts, "--repeats=1", f"--output={output}"]) == 0
    report = json.loads(output.read_text())
    assert "speedup" not in output.read_text()
    assert [row["queries_per_photo"] for row in report["workloads"]] == [1, 7, 8]
    single, shared, trained = (row["gflop_per_query"] for row in report["workloads"])
    assert 0 < shared < single < trained
    printed = capsys.readouterr().out
    assert "evaluate, 7 a photo" in printed
    assert "Loader alone" in printed
