import jax
import numpy as np
import pytest

from crec_jax.benchmark.counting import count_flops
from crec_jax.data import read_records
from crec_jax.models.build import CRecFamily
from crec_jax.models.layers import BatchNorm, moments
from crec_jax.models.outputs import DEVICE_AXIS
from crec_jax.training.state import first_state, initial_weights, replicate
from crec_jax.training.step import box_loss_fn, make_train_step, on_this_device
from crec_jax.weights import flatten
from input_pipeline.loader import Layout, TrainingBatches
from input_pipeline.stages import plan_stages
from input_pipeline.vocabulary import Vocabulary, words_of
from tests import tiny
from tests.weights import normal, random_variables

STAGE_STEPS = np.array([4, 4], np.int32)


def set_up(*overrides):
    config = tiny.config(*overrides)
    records = read_records(config, ["train"])
    family = CRecFamily(config, Vocabulary(words_of(records)), config.model.word_width)
    batch = TrainingBatches(plan_stages(records, 4, True)[1], family.featurizer, Layout(4), 1, 0)(0)
    photo, query = jax.tree.map(lambda x: x[0], (batch.photo, batch.query))
    state = first_state(
        config, flatten(random_variables(family.model, photo, query)), family.frozen
    )
    return make_train_step(box_loss_fn(family), config), state, batch, family


def flops(*overrides):
    step, state, batch, _ = set_up(*overrides)
    return count_flops(jax.make_jaxpr(step)(state, batch, STAGE_STEPS, None).jaxpr)


def test_frozen_layers_cost_no_backward_pass():
    stem, stage = 4 * 8 * 8 * 4 * (6 * 6 * 3) * 2, 4 * 4 * 4 * 8 * (3 * 3 * 4) * 2
    into_the_last_block = 2 * (4 * 4 * 4 * 4 * 8 * 2)
    # The stem's kernel gradient; the stage's kernel and input gradients; two 1x1 input gradients.
    assert flops() - flops("model.freeze_backbone=True") == stem + 2 * stage + into_the_last_block


def test_a_step_in_bfloat16_with_dropout_and_a_frozen_trunk(compiles):
    step, first, batch, _ = set_up(
        "model.freeze_backbone=True",
        "model.word_vectors=bert",
        "dtype=bfloat16",
        "model.dropout=0.1",
        "model.attention_dropout=0.1",
        "train.batch_norm=device",
        "optimizer.name=muon",
    )
    placed = replicate(first)
    compiles.clear()
    stepped, scalars = step(placed, batch, STAGE_STEPS, None)
    after, scalars = jax.tree.map(np.array, stepped), jax.tree.map(float, scalars)
    step(stepped, batch, STAGE_STEPS, None)
    assert len(compiles) == 1
    assert {"/".join(path.split("/")[:3]) for path in first.frozen} == {
        *(f"{kind}/backbone/model_{i}" for kind in ("params", "batch_stats") for i in (0, 1)),
        "params/text/words",
    }
    jax.tree.map(np.testing.assert_array_equal, after.frozen, first.frozen)
    before, params = first.params.named() | first.statistics.named(), after.params.named()
    assert all((x != before[path]).any() for path, x in after.statistics.named().items())
    # Softmax ignores a shift, so only these biases may go without a gradient.
    still = [path for path, x in params.items() if (x == before[path]).all()]
    assert all(path.endswith(("key/bias", "collect/bias", "pool_score/bias")) for path in still)
    for path, x in after.average_params.named().items():  # The first decay is 1/10.
        assert x.dtype == np.float32
        np.testing.assert_allclose(x, 0.1 * before[path] + 0.9 * params[path], atol=1e-6)
    parts = [scalars[f"loss_{name}"] for name in ("counterfactual", "contrastive", "word")]
    assert min(parts) > 0
    assert scalars["loss"] == pytest.approx(scalars["loss_box"] + 2 * sum(parts), rel=1e-5)


@pytest.mark.slow
def test_the_word_head_learns_without_changing_the_step_of_any_other_weight():
    step, first, batch, _ = set_up("model.word_head=True", "loss.word_weight=0")
    weights = first.averaged_weights()
    rest = {path: x for path, x in weights.items() if not path.startswith("params/blame/")}
    config = tiny.config("loss.word_weight=0")
    plain = set_up("loss.word_weight=0")[0](
        replicate(first_state(config, rest)), batch, STAGE_STEPS, None
    )
    stepped, scalars = jax.device_get(step(replicate(first), batch, STAGE_STEPS, None))
    np.testing.assert_allclose(scalars["gradient_norm"], plain[1]["gradient_norm"], rtol=1e-4)
    after = stepped.params.named()
    for path, x in plain[0].params.named().items():
        if path.endswith("kernel"):  # Some biases' gradients are rounding errors alone.
            np.testing.assert_allclose(after[path], x, atol=1e-5, err_msg=path)
    moved = abs(after[path := "params/blame/judge/hidden/kernel"] - weights[path])
    assert moved.max() == pytest.approx(scalars["learning_rate"], rel=0.01)


def test_inherited_weights_of_another_shape_are_listed():
    _, state, batch, family = set_up()
    weights = state.averaged_weights() | {"params/contrast/bias": np.zeros(3)}
    photo, query = jax.tree.map(lambda x: x[0], (batch.photo, batch.query))
    with pytest.raises(ValueError, match=r"1 weights .* \(params/contrast/bias\)"):
        initial_weights(family, photo, query, 0, weights)


def test_batch_norm_on_each_device_leaves_only_the_sums_of_the_losses_and_the_update():
    step, state, batch, _ = set_up("train.batch_norm=device")
    program = str(jax.make_jaxpr(step)(state, batch, STAGE_STEPS, None))
    divisors, terms, gradients, statistics = 4, 5, 2, 1
    assert program.count(f"axes=('{DEVICE_AXIS}',)") == divisors + terms + gradients + statistics


def test_on_each_device_batch_norm_sees_its_own_share():
    norm, shares = BatchNorm(3), normal(2, 5, 3)
    variables = jax.jit(norm.init)(jax.random.key(0), None)

    def normalize(x):
        (scale, shift), _ = on_this_device(lambda: norm.apply(variables, moments(x), mutable=True))
        return x * scale + shift

    expected = (shares - shares.mean(1, keepdims=True)) / shares.std(1, keepdims=True)
    found = jax.jit(jax.vmap(normalize, axis_name=DEVICE_AXIS))(shares)
    np.testing.assert_allclose(found, expected, atol=1e-3)
