"""BatchNorm and the convolution unit that the whole network is built from."""

from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from crec_jax.models.convolution import Maps, convolve
from crec_jax.models.outputs import sum_over_devices

Activation = Callable[[Array], Array]
Moments = tuple[Float[Array, " C"], Float[Array, " C"], Float[Array, ""]]  # Sums of x, x*x and 1.

# PyTorch's defaults for BatchNorm.
MOMENTUM = 0.9
EPSILON = 1e-5
# A truncated normal, Flax's default, takes several times as long to compile.
KERNEL_INIT = nn.initializers.lecun_uniform()


def leaky_relu(x: Array) -> Array:
    """The activation outside the backbone and the box head."""
    return nn.leaky_relu(x, 0.1)


def channel_sum(x: Float[Array, "*B C"]) -> Float[Array, " C"]:
    """Sums over every axis but the last, in float32."""
    return x.reshape(-1, x.shape[-1]).sum(0, dtype=jnp.float32)


def moments(x: Float[Array, "*B C"], mask: Bool[Array, "*#B"] | None = None) -> Moments:
    """Computes the sums that BatchNorm needs of a batch.

    Args:
        x: The activations.
        mask: False for the positions to leave out.

    Returns:
        Each channel's sum and sum of squares, and the number of positions.
    """
    x = x.astype(jnp.float32)
    if mask is None:
        return channel_sum(x), channel_sum(x * x), jnp.float32(x.size // x.shape[-1])
    x = jnp.where(mask[..., None], x, 0)
    count = jnp.broadcast_to(mask, x.shape[:-1]).sum(dtype=jnp.float32)
    return channel_sum(x), channel_sum(x * x), count


class BatchNorm(nn.Module):
    """BatchNorm across devices, folded into one scale and one shift for each channel.

    Unlike Flax's, it takes the batch's moments and not the batch. Early fusion can then compute
    them without building its largest tensor a second time.
    """

    features: int

    @nn.compact
    def __call__(self, batch: Moments | None) -> tuple[Float[Array, " C"], Float[Array, " C"]]:
        """Computes the normalisation, and updates the running statistics in training.

        Args:
            batch: This device's `moments`, or None to use the running statistics.

        Returns:
            The scale and the shift to apply to the activations.
        """
        shape = (self.features,)
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        running_variance = self.variable("batch_stats", "var", jnp.ones, shape)
        mean, variance = running_mean.value, running_variance.value
        if batch is not None:
            total, squares, count = sum_over_devices(batch)
            mean = total / jnp.maximum(count, 1)
            variance = jnp.maximum(squares / jnp.maximum(count, 1) - mean * mean, 0)
            running_mean.value = MOMENTUM * running_mean.value + (1 - MOMENTUM) * mean
            running_variance.value = MOMENTUM * running_variance.value + (1 - MOMENTUM) * variance
        scale = scale * jax.lax.rsqrt(variance + EPSILON)
        return scale, bias - mean * scale


class ConvUnit(nn.Module):
    """A convolution without bias, then BatchNorm, then an activation.

    A list of maps stands for their concatenation along the channels, which is never built.
    `before_norm` is a linear resampling. It commutes with a 1x1 convolution, and is cheaper after
    it.
    """

    features: int
    size: int = 1
    stride: int = 1
    activation: Activation = leaky_relu
    before_norm: Callable[[Maps], Maps] | None = None

    @nn.compact
    def __call__(self, x: Maps | Sequence[Maps], train: bool) -> Maps:
        parts: list[Maps] = list(x) if isinstance(x, Sequence) else [x]
        shape = (self.size, self.size, sum(part.shape[-1] for part in parts), self.features)
        kernel = self.param("kernel", KERNEL_INIT, shape).astype(parts[0].dtype)
        start, y = 0, None
        for part in parts:
            term = convolve(part, kernel[:, :, start : start + part.shape[-1]], self.stride)
            start, y = start + part.shape[-1], term if y is None else y + term
        assert y is not None
        if self.before_norm:
            y = self.before_norm(y)
        scale, shift = BatchNorm(self.features, name="bn")(moments(y) if train else None)
        return self.activation((y * scale + shift).astype(y.dtype))


def largest(x: Array, axis: int, keepdims: bool = False) -> Array:
    """Takes the maximum along an axis, with a gradient that is always finite.

    The gradient of `max` divides by the number of entries that equal the maximum. That number is 0
    when the compiler has recomputed the entries with a different rounding.

    Args:
        x: The values.
        axis: The axis to reduce.
        keepdims: Whether to keep that axis, with length 1.

    Returns:
        The maxima.
    """
    best = jnp.take_along_axis(x, x.argmax(axis, keepdims=True), axis, mode="promise_in_bounds")
    return best if keepdims else best.squeeze(axis)
