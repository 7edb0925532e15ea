import numpy as np
import pytest

from crec_jax.inference.calibration import Calibration
from crec_jax.models.outputs import MASKED


def test_the_fit_undoes_a_distortion_whatever_the_share_of_counterfactuals():
    rng = np.random.default_rng(0)
    labels = rng.random(40_000) < 0.2
    # For unit normals at +1 and -1, the log-odds at even priors are 2x.
    true_logit = 2 * rng.normal(np.where(labels, 1, -1))
    calibration = Calibration.fit(4 * true_logit + 6, labels)
    assert calibration == pytest.approx((0.25, -1.5), rel=0.03)


def test_rows_that_separate_perfectly_give_no_certainty():
    logit = np.array([-3.0, -2, -1, 1, 2, 3])
    probability = Calibration.fit(logit, logit > 0).match_probability(logit)
    assert (np.diff(probability) < 0).all()
    assert 0.5 < probability[2] < probability[0] < 0.95


def test_one_label_alone_changes_nothing():
    assert Calibration.fit(np.array([1.0, 2.0]), np.array([True, True])) == Calibration()


def test_a_query_without_a_known_word_is_no_evidence():
    logit, labels = np.array([-1.0, 0.5, 0, 2]), np.array([False, False, True, True])
    calibration = Calibration.fit(np.append(logit, MASKED), np.append(labels, True))
    assert calibration == Calibration.fit(logit, labels)
    assert calibration.match_probability(np.array([MASKED])) == 0.5
