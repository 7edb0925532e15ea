import jax
import numpy as np
from scipy import special

from crec_jax.models import losses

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
