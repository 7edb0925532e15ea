"""Each rewrite for speed, against the plain form in PyTorch."""

import jax
import numpy as np
import pytest

from crec_jax.models.convolution import convolve
from crec_jax.models.language import Lstm
from crec_jax.models.neck import EarlyFusion, Neck
from crec_jax.models.outputs import DEVICE_AXIS
from tests.weights import normal, random_variables

torch = pytest.importorskip("torch")
F = torch.nn.functional


@pytest.fixture(autouse=True)
def _full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def channels_first(x):
    return torch.tensor(np.moveaxis(x, -1, 1))


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach().movedim(1, -1), rtol=1e-3, atol=1e-4)


def norm(x, variables, train, *path):
    params, stats = variables["params"], variables["batch_stats"]
    for name in path:
        params, stats = params[name], stats[name]
    values = map(torch.tensor, (stats["mean"], stats["var"], params["scale"], params["bias"]))
    return F.leaky_relu(F.batch_norm(x, *values, training=train), 0.1)


def unit(x, variables, train, name):
    kernel = torch.tensor(variables["params"][name]["kernel"]).permute(3, 2, 0, 1)
    return norm(F.conv2d(x, kernel, padding="same"), variables, train, name, "bn")


def on_two_devices(module, variables, train, *inputs):
    """Each half of the batch sees the other through the device axis alone."""

    def run(*halves):
        return module.apply(variables, *halves, train, mutable=["batch_stats"])[0]

    halves = jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), inputs)
    return np.concatenate(jax.jit(jax.vmap(run, axis_name=DEVICE_AXIS))(*halves))


@pytest.mark.parametrize(
    ("size", "stride", "padding", "channels", "height"),
    [
        *[(1, 1, 0, 5, 4), (3, 1, 1, 5, 4), (3, 2, 1, 5, 4), (6, 2, 2, 3, 4)],
        *[(3, 1, 1, 128, height) for height in (1, 4, 45, 48)],  # The tall ones go Winograd's way.
    ],
)
def test_convolutions_and_their_gradients(size, stride, padding, channels, height):
    x, kernel = normal(2, height, 6, channels), normal(size, size, channels, 7) / size
    upstream = normal(2, height // stride, 6 // stride, 7)

    @jax.jit
    def run(x, kernel):
        y, backward = jax.vjp(lambda *both: convolve(*both, stride), x, kernel)
        return y, *backward(upstream)

    their_x, their_kernel = (
        channels_first(x).requires_grad_(),
        torch.tensor(kernel).requires_grad_(),
    )
    their_y = F.conv2d(their_x, their_kernel.permute(3, 2, 0, 1), None, stride, padding)
    their_y.backward(channels_first(upstream))
    y, x_grad, kernel_grad = run(x, kernel)
    close(y, their_y)
    close(x_grad, their_x.grad)
    np.testing.assert_allclose(kernel_grad, their_kernel.grad, rtol=1e-3, atol=1e-4 * height)


@pytest.mark.parametrize("train", [False, True])
def test_the_neck_equals_resampling_and_concatenating_first(train):
    maps = [normal(4, 2 * size, 3 * size, 8) for size in (4, 2, 1)]
    variables = random_variables(Neck(8), maps, False)

    def block(x, name):
        return unit(unit(x, variables, train, f"{name}_1x1"), variables, train, f"{name}_3x3")

    fine, middle, coarse = map(channels_first, maps)
    middle = torch.cat([block(F.interpolate(coarse, None, 2, "bilinear"), "up_1"), middle], 1)
    fine = torch.cat([block(F.interpolate(middle, None, 2, "bilinear"), "up_0"), fine], 1)
    middle = torch.cat([block(F.avg_pool2d(fine, 2), "down_1"), middle], 1)
    coarse = torch.cat([block(F.avg_pool2d(middle, 2), "down_2"), coarse], 1)
    close(on_two_devices(Neck(8), variables, train, maps), unit(coarse, variables, train, "out"))


@pytest.mark.parametrize("train", [False, True])
def test_early_fusion_equals_one_copy_of_the_photo_for_each_query(train):
    photo, text = normal(4, 2, 3, 8), normal(4, 5, 6)
    variables = random_variables(EarlyFusion(), photo, text, False)
    gate = unit(channels_first(text.reshape(20, 1, 1, 6)), variables, train, "text")
    expected = norm(channels_first(photo.repeat(5, 0)) * gate, variables, train, "bn")
    close(
        on_two_devices(EarlyFusion(), variables, train, photo, text).reshape(20, 2, 3, 8), expected
    )


@pytest.mark.parametrize("mask", [[True], [True, False, True, True, False]])
def test_the_lstm_equals_pytorchs_on_the_unmasked_words(mask):
    x, mask = normal(1, len(mask), 3), np.array([mask])
    variables = random_variables(Lstm(4), x, mask)
    params, theirs = variables["params"], torch.nn.LSTM(3, 4)
    weights = {
        "weight_ih_l0": params["input"]["kernel"].T,
        "weight_hh_l0": params["recurrent"].T,
        "bias_ih_l0": params["input"]["bias"],
        "bias_hh_l0": np.zeros(16),
    }
    theirs.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    ours = np.asarray(jax.jit(Lstm(4).apply)(variables, x, mask))
    np.testing.assert_allclose(ours[mask], theirs(torch.tensor(x[mask]))[0].detach(), atol=1e-5)
