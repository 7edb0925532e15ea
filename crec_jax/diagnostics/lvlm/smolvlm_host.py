"""SmolVLM as the host of an adapter, which sits in its decoder."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike, Float, Int

from crec_jax.diagnostics.lvlm.host import Ids, Lower, States, Upper
from crec_jax.diagnostics.suite import Side
from crec_jax.pretrained import llama
from crec_jax.pretrained.hub import HubModel, Params
from crec_jax.pretrained.smolvlm import SmolVlm
from crec_jax.pretrained.transformer import Adapter


class SmolVlmHost(SmolVlm):
    """Implements `Host`, which documents the methods."""

    is_causal = True

    def __init__(self, checkpoint: HubModel, dtype: DTypeLike = jnp.float32) -> None:
        super().__init__(checkpoint, dtype)
        self.num_layers = self.decoder.num_layers
        self.identity = f"{checkpoint.revision} {self.dtype.name}"

    def expected_answer(self, side: Side) -> str:
        return side.sentence or f"{side.answer.capitalize()}."  # Chat models answer like this.

    def answer_logits(
        self,
        params: Params,
        visual: Array,
        ids: Array,
        last: Array,
        answer: Array,
        adapter: Adapter | None,
    ) -> Array:
        hidden = self.suffix_states(params, visual, ids, adapter)
        return _answer_logits(self.decoder, params, hidden, last, answer)

    def lower(self, layer: int) -> Lower:
        decoder, params = self._some_layers(slice(layer))
        run_image, run_texts = jax.jit(self.prefix), jax.jit(functools.partial(_run_texts, decoder))

        def start(visual: np.ndarray) -> tuple:
            past = run_image(self.params, visual[None])

            def run(texts: Sequence[Ids]) -> Array:
                return run_texts(params, past, self.pad(texts))

            return np.asarray(past.keys)[layer:, 0], np.asarray(past.values)[layer:, 0], run

        return start

    def upper(self, layer: int) -> tuple[Upper, Params]:
        decoder, params = self._some_layers(slice(layer, None))
        del params["embeddings"]

        def run(params: Params, states: States, answer: Array) -> Array:
            keys, values = states.keys.swapaxes(0, 1), states.values.swapaxes(0, 1)
            past = llama.Past(keys, values, jnp.ones(keys.shape[1:3], bool))
            hidden, _ = decoder.run(params, states.hidden, past)
            return _answer_logits(decoder, params, hidden, states.last, answer)

        return run, params

    def _some_layers(self, layers: slice) -> tuple[llama.Decoder, Params]:
        """Takes some layers and their weights. A program that sliced them would copy them."""
        count = len(range(self.num_layers)[layers])
        kept = jax.tree.map(lambda x: jax.device_put(np.asarray(x)[layers]), self.params["layers"])
        return dataclasses.replace(self.decoder, num_layers=count), self.params | {"layers": kept}


def _run_texts(
    decoder: llama.Decoder, params: Params, past: llama.Past, ids: Int[Array, "B T"]
) -> Float[Array, "B T C"]:
    """Runs the decoder on several texts that follow one image's cached keys and values."""
    keys, values = (x[: decoder.num_layers].repeat(len(ids), 1) for x in past[:2])
    past = llama.Past(keys, values, past.mask.repeat(len(ids), 0))
    return decoder.run(params, decoder.embed(params, ids), past)[0]


def _answer_logits(
    decoder: llama.Decoder, params: Params, hidden: Array, last: Array, answer: Array
) -> Float[Array, "B A V"]:
    """The question's last token predicts the answer's first, and so on."""
    positions = last[:, None] + jnp.arange(answer.shape[1])
    return decoder.logits(params, jnp.take_along_axis(hidden, positions[..., None], 1, mode="clip"))
