"""Dual-branch attentive fusion, against the equations in NumPy, one query at a time."""

import jax
import numpy as np
import pytest
from ml_collections import ConfigDict
from scipy.special import expit, softmax

from crec_jax.models.parts import build_part
from tests.weights import normal, random_variables

CELLS, TEXT, WORDS = normal(1, 2, 6, 8), normal(1, 2, 5), normal(1, 2, 3, 5)
MASK = np.array([[[True, True, True], [True, True, False]]])


def dense(x, layer):
    return x @ layer["kernel"] + layer["bias"]


def equations_2_to_4(cells, condition, params, _):
    def attention(keys, query):
        return softmax(expit(dense(cells, params[keys])) @ expit(dense(condition, params[query])))

    collected = attention("collect", "query") @ cells
    return cells + np.outer(attention("diffuse", "query_diffuse"), collected)


def as_released(cells, condition, params, stats):
    heads = []
    for part in (slice(0, 4), slice(4, 8)):
        query = dense(condition, params["query"])[part] / 2
        collect, diffuse, value = (
            dense(cells, params[name])[:, part] for name in ("collect", "diffuse", "value")
        )
        heads.append(np.outer(expit(diffuse @ query), softmax(collect @ query) @ value))
    update = np.concatenate(heads, 1) @ params["out"].reshape(8, 8)
    update = (update - stats["bn"]["mean"]) / np.sqrt(stats["bn"]["var"] + 1e-5)
    fused = cells + update * params["bn"]["scale"] + params["bn"]["bias"]
    return np.maximum(fused, 0.1 * fused)


@pytest.mark.parametrize("order", ["parallel", "text_only", "text_first", "attribute_first"])
@pytest.mark.parametrize(
    ("kind", "branch"), [("paper", equations_2_to_4), ("release", as_released)]
)
def test_fusion(kind, branch, order):
    config = ConfigDict({"fusion": order, "attention": kind, "attention_dropout": 0.0})
    config.update(alpha_box=0.75, alpha_counterfactual=0.25)
    module = build_part("fusion", config)
    variables = random_variables(module, CELLS, TEXT, WORDS, MASK, False)
    with jax.default_matmul_precision("highest"):
        ours = jax.jit(lambda v: module.apply(v, CELLS, TEXT, WORDS, MASK, False))(variables)

    def attend(cells, condition, name="attend"):
        stats = variables.get("batch_stats", {}).get(name)
        return branch(cells, condition, variables["params"][name], stats)

    def fuse(cells, text, word, alpha):
        if order == "text_first":
            return attend(attend(cells, text), word, "attend_second")
        if order == "attribute_first":
            return attend(attend(cells, word), text, "attend_second")
        alpha = 1 if order == "text_only" else alpha
        return alpha * attend(cells, text) + (1 - alpha) * attend(cells, word)  # Eq. 5.

    for query, mask in enumerate(MASK[0]):
        cells, text, words = CELLS[0, query], TEXT[0, query], WORDS[0, query, mask]
        for_box = np.mean([fuse(cells, text, word, 0.75) for word in words], 0)
        for_words = [fuse(cells, text, word, 0.25).mean(0) for word in words]
        np.testing.assert_allclose(ours.for_box[0, query], for_box, atol=1e-5)
        np.testing.assert_allclose(np.asarray(ours.for_words)[0, query, mask], for_words, atol=1e-5)
