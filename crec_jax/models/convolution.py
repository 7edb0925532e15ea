"""Convolutions, in the form that runs fastest."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from crec_jax import devices

Maps = Float[Array, "*B H W C"]
Kernel = Float[Array, "k k C D"]

_WIDE = 128  # Channels. On narrower maps, a rewrite costs more compile time than it saves.


def convolve(x: Maps, kernel: Kernel, stride: int = 1) -> Maps:
    """A square convolution over any leading axes, padded as PyTorch pads it."""
    size = kernel.shape[0]
    if size == 1 and stride == 1:
        return (x.reshape(-1, x.shape[-1]) @ kernel[0, 0]).reshape(*x.shape[:-1], -1)
    batch = x.reshape(-1, *x.shape[-3:])
    if size == 3 and stride == 1 and x.shape[-1] >= _WIDE and devices.target().platform == "cpu":
        y = _convolve_3x3(batch, kernel)
    else:
        y = _native(batch, kernel, stride)
    return y.reshape(*x.shape[:-3], *y.shape[1:])


def _native(x: Maps, kernel: Kernel, stride: int = 1) -> Maps:
    pad = (kernel.shape[0] - 1) // 2  # "SAME" would pad one side only at stride 2.
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), [(pad, pad)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


@jax.custom_vjp
def _convolve_3x3(x: Maps, kernel: Kernel) -> Maps:
    return _native(x, kernel)


def _forward(x: Maps, kernel: Kernel) -> tuple[Maps, tuple[Maps, Kernel]]:
    return _native(x, kernel), (x, kernel)


def _backward(saved: tuple[Maps, Kernel], grad: Maps) -> tuple[Maps, Kernel]:
    """XLA's CPU kernel gradient is several times slower than these nine matrix products."""
    x, kernel = saved
    _, height, width, channels = x.shape
    padded = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    columns = jax.lax.optimization_barrier(grad.reshape(-1, grad.shape[-1]).T)
    taps = [
        (columns @ padded[:, i : i + height, j : j + width].reshape(-1, channels)).T
        for i in range(3)
        for j in range(3)
    ]
    return _native(grad, kernel[::-1, ::-1].swapaxes(2, 3)), jnp.stack(taps).reshape(kernel.shape)


_convolve_3x3.defvjp(_forward, _backward)
