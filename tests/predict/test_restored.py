"""Runs the examples of docs/flax.md, and checks them against `Predictor` and finite differences."""

import pathlib
import re

import jax
import numpy as np
import optax
import pytest

from crec_jax.config import load_config
from crec_jax.errors import InputError
from crec_jax.models.build import CRecFamily
from crec_jax.predict import Predictor
from input_pipeline.sources.scenes import make_scene
from input_pipeline.vocabulary import Vocabulary

PAGE = (pathlib.Path(__file__).parents[2] / "docs/flax.md").read_text()
PHOTO = make_scene("restored").load().resize((200, 120))


@pytest.fixture(scope="module")
def page(tiny_workdir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("restored")
    (folder / "runs").mkdir()
    (folder / "runs/scenes").symlink_to(tiny_workdir)
    PHOTO.save(folder / "photo.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", PAGE)), scope := {})
    return scope


def test_the_boxes_are_the_predictors(page, tiny_workdir):
    results = Predictor.load(tiny_workdir).predict(PHOTO, ["red circle", "blue square"])
    clipped = page["boxes"].clip(0, PHOTO.size * 2)
    np.testing.assert_allclose(clipped, [x.best_box for x in results], atol=0.02)


def test_a_step_against_the_gradient_lowers_the_loss_as_it_predicts(page):
    gradients, norm = page["gradients"], optax.tree.norm(page["gradients"])
    moved = optax.tree.add_scale(page["variables"]["params"], -1e-3 / norm, gradients)
    change = jax.jit(page["loss_fn"])(moved) - page["loss"]
    assert change < 0
    assert float(change) == pytest.approx(-1e-3 * float(norm), rel=0.1)


def test_the_export_gives_the_same_boxes(page):
    np.testing.assert_allclose(page["exported_boxes"], page["outputs"].boxes, atol=1e-4)


def test_training_mode_needs_no_pmap(page):
    def forward(variables):
        inputs, rngs = (page["photo"], page["query"]), {"dropout": jax.random.key(0)}
        return page["model"].apply(variables, *inputs, True, rngs=rngs, mutable=["batch_stats"])

    outputs, changed = jax.jit(forward)(page["variables"])
    assert np.isfinite(outputs.word_logits).all()
    old, new = (jax.tree.leaves(x["batch_stats"])[0] for x in (page["variables"], changed))
    assert not np.allclose(old, new)


def test_the_defaults_are_the_papers_preset(page):
    config = load_config("configs/crec.py:refcoco", ["model.word_head=False"])
    preset = CRecFamily(config, Vocabulary([f"w{n}" for n in range(4999)]), 300).model
    assert preset.daf == page["network"].daf
    assert page["shapes"] == jax.eval_shape(
        preset.init, jax.random.key(0), page["images"], page["words"]
    )


@pytest.mark.parametrize("queries", [[], [" "]])
def test_missing_queries_are_refused(page, queries):
    with pytest.raises(InputError):
        page["preprocess"](PHOTO, queries)
