import json

import jax
import numpy as np
import pytest

from crec_jax.benchmark.timing import PRODUCT_FLOPS, count_flops
from crec_jax.benchmark.workloads import random_family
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
    jaxpr = jax.make_jaxpr(
        lambda: model.init(jax.random.key(0), method=lambda m: m.backbone(image, False))
    )()
    assert count_flops(jaxpr.jaxpr) / 1e9 == pytest.approx(29.3, abs=0.05)


def test_the_command_reports_consistent_figures(tmp_path, capsys):
    output = tmp_path / "benchmark.json"
    parts = [f"--only={name}" for name in ("single_query", "evaluate", "train")]
    flags = ["--config=configs/crec.py", *tiny.FLAGS, "--config.train.queries_per_photo=8"]
    assert main(["benchmark", *flags, *parts, "--repeats=1", f"--output={output}"]) == 0
    report = json.loads(output.read_text())
    # The release was timed at the paper's size, so a tiny model may claim no speed-up.
    assert report["speedup"] == {"single_query": None, "evaluate": None, "train": None}
    for row in report["workloads"]:
        rate, product = row["queries_per_second"]["median"], row["product_gflops_per_second"]
        assert row["share_of_product"] == pytest.approx(rate * row["gflop_per_query"] / product)
        assert row["products_per_query"] == pytest.approx(product * 1e9 / PRODUCT_FLOPS / rate)
    assert "evaluate, 7 a photo" in capsys.readouterr().out
