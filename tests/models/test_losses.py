import jax
import numpy as np
import optax
import pytest
from scipy import special

from crec_jax.config import load_config
from crec_jax.models import losses
from crec_jax.training import optimizer
from crec_jax.training.muon import muon_steps
from crec_jax.training.packing import pack_state, unpack_state
from crec_jax.training.state import TrainState
from tests.weights import normal

LOGITS = np.float32([[[1.0, -2.0, 0.5, 50.0]] * 3])
MASK = np.array([[[True, True, True, False]] * 3])
ATTRIBUTE, IS_COUNTERFACTUAL = np.array([[1, 2, -1]]), np.array([[False, True, True]])
ODDS = np.exp(LOGITS[0, 0, :3]) / 3


def test_the_counterfactual_loss_is_cross_entropy_on_the_attribute_words_logit():
    ours = jax.jit(losses.counterfactual_loss)(LOGITS, MASK, ATTRIBUTE, IS_COUNTERFACTUAL)
    right = [1 - special.expit(-2), special.expit(0.5), ODDS.sum() / (1 + ODDS.sum())]
    np.testing.assert_allclose(ours[0], -np.log(right), rtol=1e-5)


def test_the_word_loss_is_a_softmax_over_true_and_each_word():
    ours = jax.jit(losses.word_loss)(LOGITS, MASK, ATTRIBUTE, IS_COUNTERFACTUAL)
    right = np.array([1, ODDS[2], ODDS.sum()]) / (1 + ODDS.sum())
    np.testing.assert_allclose(ours[0], -np.log(right), rtol=1e-5)


def test_the_contrastive_loss_is_equation_8():
    fusion, text = np.float32([[[3, 0]]]), np.float32([[[1, 1]]])
    negatives, mask = np.float32([[[[0, 2], [-1, 0], [5, 0]]]]), np.array([[[True, True, False]]])
    ours = jax.jit(losses.contrastive_loss)(fusion, text, negatives, mask, 0.2)
    scores = np.exp(np.array([0.5**0.5, 0, -1]) / 0.2)
    np.testing.assert_allclose(ours[0, 0], -np.log(scores[0] / scores.sum()), rtol=1e-4)


def test_the_papers_schedule_in_epochs():
    config = load_config("configs/crec.py:refcoco").optimizer
    epochs = np.array([1.5, 3, 29.9, 30.1, 35.1, 37.1, 40.75, 50, 55.1])
    rate = jax.jit(jax.vmap(lambda step: optimizer.learning_rate(config, (40_000, 20_000), step)))
    expected = np.array([0.5, 1, 1, 0.2, 0.04, 0.008, 0.5, 1, 0.2]) * 1e-4
    np.testing.assert_allclose(rate(np.int32(epochs * 1000)), expected, rtol=1e-2)


def test_updates_match_pytorchs_adam_with_clipping():
    torch = pytest.importorskip("torch")
    config = load_config(overrides=["optimizer.name=adam", "optimizer.weight_decay=0.1"]).optimizer
    params = {"params/kernel": normal(3, 2), "params/bias": normal(2)}
    zeros = jax.tree.map(np.zeros_like, params)
    first = TrainState(np.int32(0), np.int32(0), {}, params, {}, zeros, zeros, params, {})
    theirs = {name: torch.tensor(x, requires_grad=True) for name, x in params.items()}
    groups = [{"params": [x], "weight_decay": 0.1 * (x.ndim > 1)} for x in theirs.values()]
    adam = torch.optim.AdamW(groups, 0.01, (0.9, 0.98), 1e-9)
    state, update = (
        pack_state(first),
        jax.jit(lambda s, g: optimizer.update(config, s, g, 0.01, params)),
    )
    for step, scale in enumerate((1, 0.01, 3)):
        grads = {name: scale * normal(*x.shape, seed=step + 1) for name, x in params.items()}
        state = update(state._replace(step=step), pack_state(first._replace(params=grads)).params)
        for name, x in theirs.items():
            x.grad = torch.tensor(grads[name])
        torch.nn.utils.clip_grad_norm_(theirs.values(), 0.15)
        adam.step()
    for name, x in unpack_state(state, first).params.items():
        np.testing.assert_allclose(x, theirs[name].detach(), atol=1e-6)


def test_muon_matches_optaxs_on_each_hidden_kernel():
    shapes = {"a/kernel": (3, 3, 2, 8), "b/kernel": (18, 8), "c/kernel": (4, 9)}
    others = {"out/kernel": (18, 5), "words/embedding": (20, 8), "a/bias": (8,)}
    grads = {path: normal(*shape) for path, shape in (shapes | others).items()}
    steps = jax.jit(muon_steps)(grads)
    assert set(steps) == set(shapes)
    matrices = {path: grads[path].reshape(-1, shape[-1]) for path, shape in shapes.items()}
    muon = optax.contrib.muon(1.0, consistent_rms=0.2)
    theirs = jax.jit(lambda g: muon.update(g, muon.init(g), g)[0])(matrices)
    for path, x in theirs.items():
        np.testing.assert_allclose(steps[path].reshape(x.shape), -x, atol=1e-4)
