"""The CSPDarkNet backbone. Its modules are named after the keys of the published weights."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from crec_jax.models.backbones import Backbone
from crec_jax.models.convolution import Maps
from crec_jax.models.layers import ConvUnit
from crec_jax.pretrained.cspdarknet import import_backbone
from crec_jax.weights import Variables
from input_pipeline.errors import InputError

Unit = functools.partial(ConvUnit, activation=nn.silu)


class Bottleneck(nn.Module):
    """A residual block of a 1x1 and a 3x3 convolution."""

    @nn.compact
    def __call__(self, x: Maps, train: bool) -> Maps:
        width = x.shape[-1]
        return x + Unit(width, 3, name="cv2")(Unit(width, name="cv1")(x, train), train)


class CspBlock(nn.Module):
    """A cross-stage partial block: half the channels go through bottlenecks, and half skip them."""

    depth: int

    @nn.compact
    def __call__(self, x: Maps, train: bool) -> Maps:
        width = x.shape[-1]
        deep = Unit(width // 2, name="cv1")(x, train)
        for index in range(self.depth):
            deep = Bottleneck(name=f"m_{index}")(deep, train)
        return Unit(width, name="cv3")([deep, Unit(width // 2, name="cv2")(x, train)], train)


class Sppf(nn.Module):
    """Spatial pyramid pooling by three chained 5x5 max-pools."""

    @nn.compact
    def __call__(self, x: Maps, train: bool) -> Maps:
        maps = [Unit(x.shape[-1] // 2, name="cv1")(x, train)]
        for _ in range(3):
            maps.append(_max_along(_max_along(maps[-1], -2), -3))
        return Unit(x.shape[-1], name="cv2")(maps, train)


def _max_along(x: Maps, axis: int) -> Maps:
    window = (5, 1) if axis == -3 else (1, 5)
    return nn.max_pool(x, window, padding="SAME")


class CspDarkNet(Backbone):
    """A stem, then a strided convolution and a CSP block per stage. Gives the last stages' maps."""

    widths: Sequence[int] = (64, 128, 256, 512, 1024)  # The stem's channels, then each stage's.
    depths: Sequence[int] = (3, 6, 9, 3)
    frozen: bool = False  # Freezes everything but the last CSP block and SPPF.
    scales: int = 3  # The paper's K.
    file: str = ""  # The file of published weights, if any.

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(2 ** (1 + stage) for stage in range(len(self.widths)))[-self.scales :]

    @property
    def frozen_paths(self) -> tuple[str, ...]:
        return tuple(f"model_{index}" for index in range(2 * len(self.depths)) if self.frozen)

    @nn.nowrap
    def pretrained(self) -> Variables:
        def initialize() -> Variables:
            return dict(self.init(jax.random.key(0), jnp.zeros((1, 64, 64, 3)), False))

        return import_backbone(self.file, jax.eval_shape(initialize)) if self.file else {}

    @nn.compact
    def __call__(self, x: Maps, train: bool) -> list[Maps]:
        train_trunk = train and not self.frozen
        x = Unit(self.widths[0], 6, 2, name="model_0")(x, train_trunk)
        maps = []
        for stage, (width, depth) in enumerate(zip(self.widths[1:], self.depths, strict=True), 1):
            x = Unit(width, 3, 2, name=f"model_{2 * stage - 1}")(x, train_trunk)
            is_last = stage == len(self.depths)
            x = CspBlock(depth, name=f"model_{2 * stage}")(x, train if is_last else train_trunk)
            maps.append(x)
        return [*maps[-self.scales : -1], Sppf(name=f"model_{2 * len(self.depths) + 1}")(x, train)]


def build(config: ConfigDict) -> CspDarkNet:
    """Builds the backbone.

    Args:
        config: The `model` section of the config.

    Returns:
        The backbone.

    Raises:
        InputError: If the widths, depths and scales don't fit each other.
    """
    widths, depths, scales = config.backbone_widths, config.backbone_depths, config.scales
    if not scales <= len(depths) == len(widths) - 1:
        raise InputError(
            f"config.model.backbone_depths needs at least {scales} stages, and "
            "config.model.backbone_widths one entry more, for the stem."
        )
    return CspDarkNet(widths, depths, config.freeze_backbone, scales, config.backbone_weights)
