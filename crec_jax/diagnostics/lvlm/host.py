"""What training and diagnosis need from a frozen vision-language model that hosts an adapter.

An adapter splits its host's text layers into a lower part, whose output is cached, and an upper
part, through which gradients flow. B is the batch, N the visual tokens, T the text tokens that the
adapter sees, A the tokens of an answer, D the upper layers and V the vocabulary.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from PIL import Image

from crec_jax.diagnostics.suite import Side
from crec_jax.pretrained.hub import HubModel, Params
from crec_jax.pretrained.transformer import Adapter
from input_pipeline.cache import content_key, user_cache

Ids = Sequence[int]
_TEXTS_PER_PASS = 4  # An edited image has a single side, so a larger pass would mostly be padding.


class States(NamedTuple):
    """The input of the upper layers, for a batch of questions."""

    visual: Float[Array, "B N C"]
    keys: Float[Array, "B D S K"]  # Of the image's tokens, in each upper layer.
    values: Float[Array, "B D S K"]
    hidden: Float[Array, "B T C"]  # The text, as it reaches the adapter.
    last: Int[Array, " B"]  # The position of the question's last token.


# Takes one image's visual tokens. It returns their keys and values in the upper layers, and a
# function that runs the lower layers on several texts about that image.
Lower = Callable[[np.ndarray], tuple[Array, Array, Callable[[Sequence[Ids]], Array]]]
# Takes the weights, the states and the answers, and returns the logits of each answer token.
Upper = Callable[[Params, States, Int[Array, "B A"]], Float[Array, "B A V"]]


class Host(Protocol):
    """A frozen model in Flax. `SmolVlmHost` and `BlipHost` implement it."""

    checkpoint: HubModel
    dtype: jnp.dtype
    params: Params  # The weights that `answer_logits` takes.
    num_layers: int  # An adapter can precede any of these.
    is_causal: bool  # Whether those layers read from left to right, and go on to the answer.
    identity: str  # Changes whenever the model's hidden states might.

    def visual_tokens(self, image: Image.Image) -> Float[np.ndarray, "N C"]:
        """Encodes an image, through a disk cache. The last tokens form a square grid over it."""

    def question_ids(self, question: str) -> list[int]:
        """Tokenizes a question."""

    def answer_ids(self, answer: str) -> list[int]:
        """Tokenizes an answer, and adds the end token."""

    def expected_answer(self, side: Side) -> str:
        """Returns a side's right answer, in the form in which this model writes answers."""

    def text(self, ids: Ids) -> str:
        """Decodes token ids, leaving out the special tokens."""

    def generate(
        self,
        visual: Sequence[Float[np.ndarray, "N C"]],
        questions: Sequence[str],
        max_new: int,
        adapter: Adapter | None = None,
    ) -> list[list[int]]:
        """Answers each question about its image by greedy decoding, and returns the token ids."""

    def answer_logits(
        self,
        params: Params,
        visual: Float[Array, "B N C"],
        ids: Int[Array, "B T"],
        last: Int[Array, " B"],
        answer: Int[Array, "B A"],
        adapter: Adapter | None,
    ) -> Float[Array, "B A V"]:
        """Runs every layer on padded `adapted_ids`, under teacher forcing. It is pure."""

    def lower(self, layer: int) -> Lower:
        """Returns the layers below `layer`."""

    def upper(self, layer: int) -> tuple[Upper, Params]:
        """Returns the rest of the model as a pure function, and its weights."""


def adapted_ids(host: Host, question: Ids, answer: Ids) -> tuple[int, ...]:
    """Returns the tokens that pass the adapter. An answer's last token predicts nothing."""
    return (*question, *answer[:-1]) if host.is_causal else tuple(question)


class LowerStates:
    """Caches the output of the layers below an adapter, which all adapters at that layer share."""

    def __init__(self, host: Host, layer: int) -> None:
        source = content_key(f"1 {host.identity} {layer}".encode())[:16]
        self._cache = user_cache("decoder-states", source)

    def fill(self, lower: Lower, visual: np.ndarray, texts: Sequence[Ids]) -> list[tuple[str, str]]:
        """Computes the states that are missing, for several texts about one image.

        Args:
            lower: The host's lower layers.
            visual: The image's visual tokens.
            texts: The `adapted_ids` of each text.

        Returns:
            The cache keys of each text's image and of its hidden states, for `read`.
        """
        cache, image_key = self._cache, content_key(visual.tobytes())
        keys = {tuple(ids): content_key(f"{image_key} {tuple(ids)}".encode()) for ids in texts}
        missing = sorted((ids for ids, key in keys.items() if key not in cache), key=len)
        if image_key not in cache or missing:
            image_keys, image_values, run = lower(visual)
            image = {"visual": visual, "keys": image_keys, "values": image_values}
            cache.write(image_key, {name: np.asarray(x) for name, x in image.items()})
        for start in range(0, len(missing), _TEXTS_PER_PASS):
            some = missing[start : start + _TEXTS_PER_PASS]
            rows = len(some) if len(some) <= _TEXTS_PER_PASS // 2 else _TEXTS_PER_PASS
            states = np.asarray(run([some[row % len(some)] for row in range(rows)]))
            for ids, hidden in zip(some, states, strict=False):
                cache.write(keys[ids], {"hidden": hidden[: len(ids)]})
        return [(image_key, keys[tuple(ids)]) for ids in texts]

    def read(self, keys: Sequence[tuple[str, str]], lasts: Sequence[int], length: int) -> States:
        """Reads a batch, given each question's last position, and pads its texts to `length`."""
        images = {key: self._cache.read(key) for key, _ in dict(keys).items()}
        texts = (self._cache.read(key)["hidden"] for _, key in keys)
        return States._make(
            [
                *(np.stack([images[key][name] for key, _ in keys]) for name in States._fields[:3]),
                np.stack([np.pad(x, [(0, length - len(x)), (0, 0)], "edge") for x in texts]),
                np.array(lasts, np.int32),
            ]
        )
