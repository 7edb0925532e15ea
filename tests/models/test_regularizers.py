import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ml_collections import ConfigDict

from crec_jax.diagnostics.suite import FACTORS
from crec_jax.models import regularizers
from crec_jax.models.outputs import DEVICE_AXIS
from input_pipeline.records import AttributeType

CONFIG = ConfigDict({"invariance_weight": 2.0, "change_weight": 10.0, "margin": 0.5})
# From EAST, chords of the unit circle of 0, 1 and 0.2: the cosines are 1, 0.5 and 0.98.
EAST, FAR, NEAR = [3.0, 0.0], [1.0, 3**0.5], [49.0, 99**0.5]


def on_devices(function, *arrays):
    """The first axis stands for devices, whose shares add up."""
    mapped = jax.vmap(lambda *x: function(*x, CONFIG), axis_name=DEVICE_AXIS)
    total, terms = jax.jit(mapped)(*map(np.array, arrays))
    return [float(x.sum()) for x in (terms["loss_invariance"], terms["loss_change"], total)]


@pytest.mark.parametrize(
    ("factor", "invariance", "change"),
    [
        ("quantifier", (0.2 + 1) / 2, 0.5),  # The object stream, which stood still.
        ("attribute", (0 + 1) / 2, 0.3),
        ("relation", (0 + 0.2) / 2, 0),  # Past the margin.
        ("negation", (0 + 0.2 + 1) / 3, 0),
    ],
)
def test_a_pair_worked_on_paper(factor, invariance, change):
    edited = regularizers.FACTOR_STREAMS[factor]
    found = on_devices(regularizers.pair_terms, [[EAST] * 3], [[EAST, NEAR, FAR]], [edited], [True])
    assert found == pytest.approx([invariance, change, 2 * invariance + 10 * change], abs=1e-5)


@pytest.mark.parametrize(("angle", "slope"), [(1e-3, -10), (0.0, 0)])
def test_streams_that_are_almost_equal_are_pushed_apart_at_full_strength(angle, slope):
    def total(angle):
        first = jnp.array([[EAST] * 3])
        second = first.at[0, 0].set(jnp.stack([jnp.cos(angle), jnp.sin(angle)]))
        pair = first, second, jnp.array([0]), jnp.array([True])
        return regularizers.pair_terms(*pair, CONFIG)[0]

    found = jax.vmap(jax.grad(total), axis_name=DEVICE_AXIS)(jnp.array([angle]))
    assert found[0] == pytest.approx(slope, abs=1e-2)


def test_every_factor_has_a_rule():
    assert set(regularizers.FACTOR_STREAMS) == set(FACTORS)


def test_queries_are_compared_with_the_next_row_and_averaged_over_all_devices():
    still, moved = [EAST] * 3, [EAST, NEAR, FAR]
    streams = [[[still, moved, still, moved]], [[moved, still, moved, still]]]
    types = [
        [[AttributeType.COLOR, 0, AttributeType.HEAD_NOUN, 0]],
        [[0, 0, AttributeType.ABSOLUTE_LOCATION, 0]],
    ]
    invariance, change, _ = on_devices(regularizers.query_terms, streams, types)
    assert invariance == pytest.approx((1 + 1.2 + 0.2) / 6, abs=1e-5)
    assert change == pytest.approx((0.3 + 0.5 + 0) / 3, abs=1e-5)
    assert on_devices(regularizers.query_terms, streams, np.zeros_like(types)) == [0, 0, 0]
