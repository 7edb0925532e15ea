import json
from unittest import mock

import jax
import numpy as np
import pytest

from crec_jax import devices
from crec_jax.benchmark import run
from crec_jax.benchmark.counting import count_collectives, count_flops
from crec_jax.benchmark.timing import Spread, Stopwatch, Timing
from crec_jax.benchmark.workloads import Work, random_family
from crec_jax.config import load_config
from crec_jax.main import main
from tests import tiny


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
    """A call answers 8 queries with 80 GFLOP in 2 s, where a product of 17.18 GFLOP takes 0.1 s."""
    timing = Timing(Spread(2, 1, 4), Spread(0.1, 0.05, 0.3), 3)
    stopwatch, workloads = mock.create_autospec(Stopwatch), mock.Mock()
    stopwatch.return_value.time.return_value = timing
    workloads.return_value.evaluation.return_value = Work(None, 8, 80 * 10**9)
    monkeypatch.setattr(run, "Stopwatch", stopwatch)
    monkeypatch.setattr(run, "Workloads", workloads)
    report = run.run_benchmark(load_config("configs/crec.py:refcoco"), ["evaluate"], 1)
    (row,) = report["workloads"]
    assert row["queries_per_second"] == {"median": 4, "low": 2, "high": 8}
    expected = {
        "product_gflops_per_second": 171.8,
        "products_per_query": 2.5,
        "gflop_per_query": 10,
        "share_of_product": 0.2328,
        "speedup": 1.88,  # The release takes 4.7 products.
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-3)


def test_the_command_times_the_real_work(tmp_path, capsys):
    output = tmp_path / "benchmark.json"
    parts = [f"--only={name}" for name in ("single_query", "evaluate", "train")]
    flags = ["--config=configs/crec.py", *tiny.FLAGS, "--config.train.queries_per_photo=8"]
    assert main(["benchmark", *flags, *parts, "--repeats=1", f"--output={output}"]) == 0
    report = json.loads(output.read_text())
    # The release was timed at the paper's size, so a tiny model may claim no speed-up.
    assert report["speedup"] == {"single_query": None, "evaluate": None, "train": None}
    single, shared, trained = (row["gflop_per_query"] for row in report["workloads"])
    assert 0 < shared < single < trained
    assert "evaluate, 7 a photo" in capsys.readouterr().out
