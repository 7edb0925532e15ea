"""OWL-ViT's detector as a backbone: a pyramid of its patches' embeddings and boxes."""

import math
from collections.abc import Mapping

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from crec_jax.models.backbones import Backbone
from crec_jax.models.convolution import Maps
from crec_jax.pretrained import owlvit, transformer
from crec_jax.pretrained.hub import HubModel
from crec_jax.weights import Variables
from input_pipeline.errors import InputError

_GEOMETRY_GAIN = 3.0  # A few channels must be heard among the embedding's hundreds.
_SMALLEST_SIDE = 1e-3  # As a share of the canvas. It keeps logarithms finite.


class OwlVit(Backbone):
    """The finer map has every patch. The coarser keeps the likeliest object of each 2 x 2."""

    tower: owlvit.Detector
    source: str  # A folder or a hub name.
    scales: int
    dropout: float
    frozen: bool
    is_cached: bool  # Then the tower runs before training, and is no part of the weights.

    gives_boxes = True

    @property
    def strides(self) -> tuple[int, ...]:
        return (self.tower.patch, 2 * self.tower.patch)[-self.scales :]

    @property
    def frozen_paths(self) -> tuple[str, ...]:
        return ("tower",) if self.frozen and not self.is_cached else ()

    @nn.nowrap
    def pretrained(self) -> Variables:
        if self.is_cached:
            return {}
        _, variables = owlvit.load_detector(HubModel.named(self.source))
        return {"params": {"tower": variables["params"]}}

    def __call__(self, image: Maps, train: bool) -> list[Maps]:
        tower = self.tower
        if not self.is_initializing():  # The matrices stay float32, but multiply in this type.
            tower, variables = tower.unbind()
            tower = tower.bind(transformer.with_kernels_in(image.dtype, dict(variables)))
        return self.from_cache(as_maps(tower(255 * image.astype(jnp.float32))), train)

    @nn.compact
    def from_cache(self, photo: Mapping[str, Maps], train: bool) -> list[Maps]:
        embeddings = photo["embeddings"].astype(jnp.float32)
        embeddings *= embeddings.shape[-1] ** 0.5  # From unit length to values of order 1.
        # Whole channels, since drawing a number for every value would slow a CPU's step.
        embeddings = nn.Dropout(self.dropout, (1, 2), deterministic=not train)(embeddings)
        boxes, objectness = photo["boxes"].clip(0, 1), photo["objectness"]
        score = objectness[..., 0] + _log_size(boxes).sum(-1)  # People refer to large things.
        fine = (embeddings, boxes, objectness)
        levels = [fine, tuple(_best_of_four(x, score) for x in fine)]
        return [_describe(*level) for level in levels[-self.scales :]]


def as_maps(found: owlvit.Detections) -> dict[str, Maps]:
    """What a cache holds: each patch's embedding, box, and logit for an unrelated text."""
    side = math.isqrt(found.boxes.shape[1])
    parts = {
        "embeddings": found.embeddings,
        "boxes": found.boxes,
        "objectness": found.shift * found.scale,
    }
    return {name: x.reshape(len(x), side, side, -1) for name, x in parts.items()}


def _log_size(boxes: Float[Array, "*B 4"]) -> Float[Array, "*B 2"]:
    return jnp.log(jnp.maximum(boxes[..., 2:] - boxes[..., :2], _SMALLEST_SIDE))


def _best_of_four(x: Maps, score: Float[Array, "P H W"]) -> Maps:
    def blocks(x: Array) -> Array:
        count, side = x.shape[0], x.shape[1] // 2
        return (
            x.reshape(count, side, 2, side, 2, -1).swapaxes(2, 3).reshape(count, side, side, 4, -1)
        )

    return jnp.take_along_axis(blocks(x), blocks(score).argmax(3, keepdims=True), 3)[:, :, :, 0]


def _describe(embeddings: Maps, boxes: Maps, objectness: Maps) -> Maps:
    """What each cell's object is, where it is, and last its box as `Backbone.gives_boxes` asks."""
    side = boxes.shape[1]
    centre, log_size = (boxes[..., :2] + boxes[..., 2:]) / 2, _log_size(boxes)
    geometry = [
        4 * boxes - 2,
        8 * abs(centre - 0.5) - 2,
        log_size + 1.5,
        4 * jnp.exp(log_size.mean(-1, keepdims=True)) - 1,
        objectness / 2 + 4,
    ]
    cell_centres = jnp.stack(jnp.indices((side, side))[::-1], -1) + 0.5
    start = [centre * side - cell_centres, log_size + jnp.log(side)]
    return jnp.concatenate([embeddings, *(_GEOMETRY_GAIN * x for x in geometry), *start], -1)


def build(config: ConfigDict) -> OwlVit:
    """From `config.model`. The tower is downloaded if need be."""
    if not config.backbone_weights or config.scales > 2:
        raise InputError(
            "The owlvit backbone needs a model's hub name or folder in "
            "config.model.backbone_weights, and a config.model.scales of 1 or 2. "
            "The `pretrained` preset sets both."
        )
    model = HubModel.named(config.backbone_weights)
    model.expect("owlvit")
    vision, text = model.config["vision_config"], model.config["text_config"]
    patch = vision["patch_size"]
    return OwlVit(
        owlvit.Detector(
            transformer.Shape.of(vision), patch, vision["image_size"] // patch, text["hidden_size"]
        ),
        config.backbone_weights,
        config.scales,
        config.feature_dropout,
        config.freeze_backbone,
        config.cache_features,
    )
