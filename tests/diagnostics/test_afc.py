import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crec_jax.diagnostics import afc, attribution
from crec_jax.diagnostics.attribution import Features, Probe, grid_regions

SIZE = (160, 80)
CELLS = grid_regions((0, 0, *SIZE), 8, 8)
REGION = afc.region_map([(20, 40, 60, 70)], SIZE)
INSIDE = np.pad(np.ones((3, 2)), [(4, 1), (1, 5)]).ravel()


def coherence(factor, rest):
    return afc.attribution_factor_coherence(afc.paint([factor, rest], CELLS, SIZE), REGION, 0.5)


def test_afc_is_high_on_the_region_and_falls_when_the_other_words_look_there_too():
    assert coherence(INSIDE, np.ones(64)) == pytest.approx(1)
    assert coherence(INSIDE, INSIDE) == pytest.approx(0.5)
    assert coherence(np.zeros(64), INSIDE) == pytest.approx(-0.5)
    assert coherence(INSIDE.reshape(8, 8).T.ravel(), np.ones(64)) < 0


def test_afc_of_random_maps_is_near_zero():
    scores = [coherence(*maps) for maps in np.random.default_rng(0).random((300, 2, 64))]
    assert abs(np.mean(scores)) < 0.02


@given(st.floats(0, 150), st.floats(0, 70), st.floats(0.5, 10), st.floats(0.5, 10))
def test_painting_keeps_the_weight_and_its_place(x, y, width, height):
    painted = afc.paint([3.0], [(x, y, x + width, y + height)], SIZE)
    assert painted.sum() == pytest.approx(3)
    centre = painted.sum(0) @ (np.arange(afc.SIDE) + 0.5) / 3 * SIZE[0] / afc.SIDE
    assert centre == pytest.approx(x + width / 2, abs=SIZE[0] / afc.SIDE / 2)


def probe(values, evaluate):
    values = np.array(values, float)
    return Probe([Features(values, np.zeros_like(values), CELLS[: len(values)])], evaluate)


def test_grad_cam_of_a_case_worked_by_hand():
    gradients = np.array([[[1, 0], [3, -2]], [[0, 1], [0, 1]]])  # Means: (2, -1) and (0, 1).
    found = attribution.grad_cam(probe([[3, 1], [1, 4]], lambda _: (np.zeros(2), [gradients])))
    np.testing.assert_allclose(found, [[5, -2], [1, 4]])


def test_integrated_gradients_of_polynomials_are_the_known_shares():
    def evaluate(values):  # a * b**2, which gives b twice a's share, and a + 3 b.
        (a,), (b,) = values[0]
        return np.array([a * b**2, a + 3 * b]), [np.array([[[b**2], [2 * a * b]], [[1], [3]]])]

    found = attribution.integrated_gradients(probe([[3], [2]], evaluate))
    np.testing.assert_allclose(found.weights, [[4, 8], [3, 6]])
    assert found.points == 5


def step_at(place):
    def evaluate(values):
        y = np.tanh(40 * (values[0][0, 0] - place))
        return np.array([y, 0]), [np.array([[[40 * (1 - y**2)]], [[0]]])]

    return probe([[1]], evaluate)


@given(st.floats(0, 1))
def test_integrated_gradients_find_a_sharp_step_anywhere(place):
    found = attribution.integrated_gradients(step_at(place))
    change = np.tanh(40 * (1 - place)) + np.tanh(40 * place)
    assert found.weights[0].sum() == pytest.approx(change, rel=0.05)
    assert found.points <= 21


def test_an_integral_that_runs_out_of_points_says_how_far_off_it_is():
    found = attribution.integrated_gradients(step_at(0.37), max_points=5)
    assert found.error[0] == pytest.approx(1, abs=0.01)


def test_integrated_gradients_ask_an_accelerator_for_full_float32():
    product, programs = jax.jit(lambda x: x @ x.T), []

    def evaluate(values):
        programs.append(product.trace(values[0]).lower(lowering_platforms=("tpu",)).as_text())
        return np.zeros(2), [np.zeros((2, 1, 1))]

    attribution.grad_cam(probe([[1]], evaluate))  # Traced first, at the default precision.
    attribution.integrated_gradients(probe([[1]], evaluate))
    assert ["HIGHEST" in program for program in programs] == [False] + [True] * 5
