"""BLIP-VQA as the host of an adapter, which sits in its question encoder."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, DTypeLike, Float, Int
from PIL import Image

from crec_jax.diagnostics.lvlm.host import Ids, Lower, LowerStates, States, Upper
from crec_jax.diagnostics.suite import Side
from crec_jax.pretrained import blip, transformer
from crec_jax.pretrained.hub import HubModel, Params
from crec_jax.pretrained.transformer import Adapter, Memory
from input_pipeline.cache import content_key, user_cache
from input_pipeline.errors import InputError
from input_pipeline.lexicon import NUMBER_WORDS


class BlipHost(blip.Parts):
    """Implements `Host`, which documents the methods."""

    is_causal = False

    def __init__(self, checkpoint: HubModel, dtype: DTypeLike = jnp.float32, side: int = 0) -> None:
        """Loads the model for images of `side` pixels. With 0, it takes the model's own side."""
        vision = checkpoint.config["vision_config"]
        if side and side < vision["patch_size"]:
            raise InputError(f"The image side is {side}; expected {vision['patch_size']} or more.")
        super().__init__(checkpoint, side or vision["image_size"], dtype)
        self.num_layers = self.answerer.shape.num_layers
        self.identity = f"{checkpoint.revision} {self.dtype.name} {self.side}"
        tables = {"question_tables": self.question_tables, "answer_tables": self.answer_tables}
        output = {"output": self.output.T, "output_bias": self.output_bias}
        self.params = self.variables["params"] | jax.device_put(tables | output)
        self._tokens = user_cache("visual-tokens", content_key(f"1 {self.identity}".encode())[:16])
        self._lower = functools.cache(self.lower)
        self._read_questions = jax.jit(self._remember_questions)
        self._next_tokens = jax.jit(lambda *x: self._decode(*x).argmax(-1))

    def visual_tokens(self, image: Image.Image) -> np.ndarray:
        return transformer.cached_tokens(
            self._tokens, image, lambda x: np.asarray(self.encode_image(x))[0]
        )

    def question_ids(self, question: str) -> list[int]:
        ids, limit = self.tokenizer.encode(question).ids, len(self.question_tables[1])
        if len(ids) > limit - limit % 8:  # Padding must fit too.
            raise InputError(
                f"The question that starts {question[:40]!r} has {len(ids)} tokens; BLIP reads at "
                f"most {limit - limit % 8}. Shorten or remove it."
            )
        return ids

    def answer_ids(self, answer: str) -> list[int]:
        return [*self.tokenizer.encode(answer, add_special_tokens=False).ids, self.end]

    def expected_answer(self, side: Side) -> str:
        count = side.answer.lower()  # BLIP answers in a word or two, and counts in digits.
        return str(NUMBER_WORDS.index(count)) if count in NUMBER_WORDS else side.answer

    def text(self, ids: Ids) -> str:
        return self.tokenizer.decode(list(ids))

    def generate(
        self,
        visual: Sequence[np.ndarray],
        questions: Sequence[str],
        max_new: int,
        adapter: Adapter | None = None,
    ) -> list[list[int]]:
        # The model alone shares its cached states with adapters in the last layer but one.
        layer = adapter.layer if adapter else max(self.num_layers - 2, 0)
        # States can't be evicted while their `LowerStates` lives, so it lives for one batch.
        cache, lower = LowerStates(self, layer), self._lower(layer)
        texts, images = list(map(self.question_ids, questions)), [x.tobytes() for x in visual]
        keys: dict[int, tuple[str, str]] = {}
        for image in dict.fromkeys(images):
            rows = [row for row, other in enumerate(images) if other == image]
            found = cache.fill(lower, visual[rows[0]], [texts[row] for row in rows])
            keys.update(zip(rows, found, strict=True))
        length, lasts = transformer.pad_ids(texts, 0).shape[1], [len(ids) - 1 for ids in texts]
        states = cache.read([keys[row] for row in sorted(keys)], lasts, length)
        memories = self._read_questions(self.params, states, adapter)

        # Answers are so short that each step decodes them anew, padded to a power of two.
        answers, limit = np.zeros((len(texts), 0), np.int32), len(self.answer_tables[1]) // 2
        for done in range(min(max_new, limit)):
            if (answers == self.end).any(1).all():
                break
            padded = np.pad(answers, [(0, 0), (0, 2 ** done.bit_length() - done)])
            following = np.asarray(self._next_tokens(self.params, memories, padded))[:, done]
            answers = np.column_stack([answers, following])
        return [x[: x.index(self.end) + 1] if self.end in x else x for x in answers.tolist()]

    def answer_logits(
        self,
        params: Params,
        visual: Array,
        ids: Array,
        last: Array,
        answer: Array,
        adapter: Adapter | None,
    ) -> Array:
        layer = adapter.layer if adapter else 0
        image = self._apply(params, "remember_image", visual)
        hidden = self._run_lower(params, image[:layer], ids, last)
        if adapter:
            hidden += adapter.change(hidden, visual)
        return self._decode(params, self._run_upper(params, image[layer:], hidden, last), answer)

    def lower(self, layer: int) -> Lower:
        run_image = jax.jit(lambda params, x: self._apply(params, "remember_image", x[None]))
        run_texts = jax.jit(self._run_lower)

        def start(visual: np.ndarray) -> tuple:
            image = run_image(self.params, visual)

            def run(texts: Sequence[Ids]) -> Array:
                last = np.array([len(ids) - 1 for ids in texts], np.int32)
                return run_texts(self.params, image[:layer], transformer.pad_ids(texts, 0), last)

            keys, values = (np.concatenate([x[part] for x in image[layer:]]) for part in (0, 1))
            return keys, values, run

        return start

    def upper(self, layer: int) -> tuple[Upper, Params]:
        def run(params: Params, states: States, answer: Array) -> Array:
            memories = self._remember_questions(params, states, None)
            return self._decode(params, memories, answer)

        blocks = {f"block{index}" for index in range(layer, self.num_layers)}
        params = self.params | {"encoder": {x: self.params["encoder"][x] for x in sorted(blocks)}}
        return run, {x: params[x] for x in params if x not in ("question_tables", "image_memory")}

    def _apply(self, params: Params, method: str, *inputs: Any) -> Any:
        return self.answerer.apply({"params": params}, *inputs, method=method)

    def _run_lower(
        self, params: Params, image: list[Memory], ids: Int[Array, "B T"], last: Array
    ) -> Float[Array, "B T C"]:
        """Embeds the questions, and runs a block for each memory."""
        words, positions = params["question_tables"]
        embedded = self._apply(params, "embed_questions", words[ids] + positions[: ids.shape[1]])
        return self._apply(params, "encode", embedded, _up_to(last, ids.shape[1]), image)

    def _run_upper(
        self, params: Params, image: list[Memory], hidden: Float[Array, "B T C"], last: Array
    ) -> list[Memory]:
        """Runs the encoder's last blocks, and returns what the decoder attends to."""
        mask, first = _up_to(last, hidden.shape[1]), self.num_layers - len(image)
        encoded = self._apply(params, "encode", hidden, mask, image, first)
        return self._apply(params, "remember_questions", encoded, mask)

    def _remember_questions(
        self, params: Params, states: States, adapter: Adapter | None
    ) -> list[Memory]:
        hidden = states.hidden + (adapter.change(states.hidden, states.visual) if adapter else 0)
        layers = range(states.keys.shape[1])
        image = [Memory(states.keys[:, index], states.values[:, index]) for index in layers]
        return self._run_upper(params, image, hidden, states.last)

    def _decode(
        self, params: Params, questions: list[Memory], answer: Int[Array, "B A"]
    ) -> Float[Array, "B A V"]:
        words, positions = params["answer_tables"]
        ids = jnp.pad(answer[:, :-1], [(0, 0), (1, 0)], constant_values=self.start)
        embedded = words[ids] + positions[: ids.shape[1]]
        states = self._apply(params, "decode", embedded, True, questions)
        return states @ params["output"] + params["output_bias"]


def _up_to(last: Int[Array, " B"], length: int) -> Bool[Array, "B 1 T"]:
    """Masks the padding after each question's last token."""
    return jnp.arange(length) <= last[:, None, None]
