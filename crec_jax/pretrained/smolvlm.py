"""SmolVLM (Marafioti et al. 2025): a vision tower that feeds visual tokens to a Llama decoder.

A chat is split into a prefix, which contains the image and is shared by all questions about it, and
a suffix with the question. N is the number of visual tokens of an image. They form a square grid
over the whole image, in row-major order.
"""

import functools
import json
import math
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from jaxtyping import Array, DTypeLike, Float, Int, UInt8
from PIL import Image

from crec_jax.pretrained import llama, transformer
from crec_jax.pretrained.hub import HubModel, Params
from crec_jax.pretrained.transformer import Adapter
from input_pipeline import cache
from input_pipeline.errors import InputError

MODEL_TYPE = "idefics3"
_AROUND_IMAGE, _END = "<fake_token_around_image>", "<end_of_utterance>"


class Vision(nn.Module):
    """SigLIP's vision tower, and a connector that merges squares of `merge` x `merge` patches."""

    shape: transformer.Shape
    patch: int
    grid: int
    merge: int
    width: int

    @nn.compact
    def __call__(self, pixels: UInt8[Array, "B H W 3"]) -> Float[Array, "B N C"]:
        side, width, cells = self.grid * self.patch, self.shape.width, self.grid // self.merge
        x = transformer.cut_patches(pixels[:, :side, :side] / 127.5 - 1, self.patch)
        x = nn.Dense(width, name="patches")(x)
        x += self.param("positions", nn.initializers.zeros, (self.grid**2, width))
        x = transformer.Encoder(self.shape, name="encoder")(x)
        x = nn.LayerNorm(self.shape.epsilon, name="norm")(x)
        x = x.reshape(len(x), cells, self.merge, cells, -1).swapaxes(2, 3)
        return nn.Dense(self.width, False, name="connector")(x.reshape(len(x), cells**2, -1))


class SmolVlm:
    """The frozen model. An image is one tile, as with transformers' `do_image_splitting=False`."""

    def __init__(self, checkpoint: HubModel, dtype: DTypeLike = jnp.float32) -> None:
        """Loads the decoder and the tokenizer. The vision tower is loaded on first use.

        Args:
            checkpoint: The model's files.
            dtype: The dtype in which matrices are multiplied. Everything else is float32.

        Raises:
            InputError: The checkpoint is not of a SmolVLM that this port supports.
        """
        checkpoint.expect(MODEL_TYPE)
        self.checkpoint, self.dtype = checkpoint, jnp.dtype(dtype)
        config = checkpoint.config
        try:
            vision, text = config["vision_config"], config["text_config"]
            self._side, patch = vision["image_size"], vision["patch_size"]
            shape, merge = transformer.Shape.of(vision), config["scale_factor"]
            self._vision = Vision(shape, patch, self._side // patch, merge, text["hidden_size"])
            self._longest_edge = _image_settings(checkpoint)["size"]["longest_edge"]
            self.decoder, self.params = llama.read_decoder(
                checkpoint, text, "model.text_model", dtype
            )
        except KeyError as error:
            raise InputError(
                f"The config of {checkpoint.name} lacks {error}; run it with --backend=torch."
            ) from error
        self._tokenizer = tokenizers.Tokenizer.from_file(str(checkpoint.file("tokenizer.json")))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        (self.end,) = self._ids(_END)
        self._before = np.array(self._ids(f"<|im_start|>User:{_AROUND_IMAGE}<global-img>"))
        self._after = np.array(self._ids(_AROUND_IMAGE))
        self._turn = self._ids(f"{_END}\nAssistant:")
        # From here on, "<image>" in a user's question is plain text.
        self._tokenizer.encode_special_tokens = True
        key = cache.content_key(f"1 {checkpoint.revision} {self.dtype.name}".encode())[:16]
        self._cache = cache.user_cache("visual-tokens", key)
        self._encode = jax.jit(self._vision.apply)
        self._prefill = jax.jit(self.prefix)
        self._generate = jax.jit(self._continue, static_argnames="max_new")

    def pixels(self, image: Image.Image) -> UInt8[np.ndarray, "H W 3"]:
        """Resizes an RGB image to the model's square input, in two steps as transformers does."""
        longest, aspect = self._longest_edge, image.width / image.height
        short = max(
            2 * math.ceil(int(longest / aspect if aspect >= 1 else longest * aspect) / 2), 1
        )
        size = (longest, short) if aspect >= 1 else (short, longest)
        image = image.resize(size, Image.Resampling.LANCZOS)
        return np.asarray(image.resize((self._side, self._side), Image.Resampling.LANCZOS))

    def encode_image(self, image: Image.Image) -> Float[np.ndarray, "N C"]:
        """Returns the visual tokens of an RGB image, without reading or writing the cache."""
        return np.asarray(self._encode(self._vision_variables, self.pixels(image)[None]))[0]

    def visual_tokens(self, image: Image.Image) -> Float[np.ndarray, "N C"]:
        """Encodes an image, with a disk cache that is keyed by its pixels and the weights.

        Args:
            image: An RGB image.

        Returns:
            The connector's output.
        """
        return transformer.cached_tokens(self._cache, image, self.encode_image)

    def question_ids(self, question: str) -> list[int]:
        """Returns the token ids of a question's suffix, up to where the answer starts."""
        return self._ids(question) + self._turn

    def answer_ids(self, answer: str) -> list[int]:
        """Returns the token ids of an answer as the model would write it, with the end token."""
        return [*self._ids(f" {answer}"), self.end]

    def text(self, ids: Sequence[int]) -> str:
        """Decodes token ids, leaving out the special tokens."""
        return self._tokenizer.decode(list(ids))

    def pad(self, rows: Sequence[Sequence[int]]) -> Int[np.ndarray, "B T"]:
        """Pads lists of token ids with the end token, as `transformer.pad_ids` does."""
        return transformer.pad_ids(rows, self.end)

    def prefix(self, params: Params, visual: Float[Array, "B N C"]) -> llama.Past:
        """Returns the key-value cache of the prefix. This is a pure function."""
        return self.decoder.run(params, self._prefix_inputs(params, visual))[1]

    def suffix_states(
        self,
        params: Params,
        visual: Float[Array, "B N C"],
        ids: Int[Array, "B T"],
        adapter: Adapter | None = None,
    ) -> Float[Array, "B T C"]:
        """Runs the prefix and a suffix in one pass. This is a pure function.

        Args:
            params: The decoder's weights.
            visual: The visual tokens.
            ids: The suffix's token ids.
            adapter: An update of the suffix's hidden states, or None.

        Returns:
            The last layer's output for the suffix.
        """
        prefix = self._prefix_inputs(params, visual)
        hidden = jnp.concatenate([prefix, self.decoder.embed(params, ids)], 1)
        edit = _edit(adapter, visual, prefix.shape[1])
        return self.decoder.run(params, hidden, edit=edit)[0][:, prefix.shape[1] :]

    def generate(
        self,
        visual: Sequence[Float[np.ndarray, "N C"]],
        questions: Sequence[str],
        max_new: int,
        adapter: Adapter | None = None,
        answer_start: str = "",
    ) -> list[list[int]]:
        """Answers questions by greedy decoding. Equal images share one pass over the prefix.

        Args:
            visual: The visual tokens of each question's image.
            questions: The questions.
            max_new: The most tokens in an answer.
            adapter: An update of the suffix's hidden states, or None.
            answer_start: Words that every answer is made to begin with. They are not returned.

        Returns:
            The token ids of each answer, including the end token if it was reached.
        """
        distinct = {tokens.tobytes(): tokens for tokens in visual}
        prefixes = {key: self._prefill(self.params, x[None]) for key, x in distinct.items()}
        rows = [self.question_ids(question) + self._ids(answer_start) for question in questions]
        answers = self._generate(
            self.params,
            [prefixes[tokens.tobytes()] for tokens in visual],
            np.stack(visual),
            self.pad(rows),
            np.array([len(row) for row in rows], np.int32),
            adapter,
            max_new=max_new,
        ).tolist()
        return [row[: row.index(self.end) + 1] if self.end in row else row for row in answers]

    def _continue(
        self,
        params: Params,
        prefixes: list[llama.Past],
        visual: Array,
        ids: Array,
        lengths: Array,
        adapter: Adapter | None,
        max_new: int,
    ) -> Array:
        past = llama.Past(*map(jnp.concatenate, zip(*prefixes, strict=True), (1, 1, 0)))
        edit = _edit(adapter, visual, 0)
        return self.decoder.generate(params, past, ids, lengths, max_new, self.end, edit)

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def _prefix_inputs(self, params: Params, visual: Array) -> Array:
        before, after = (
            self.decoder.embed(params, jnp.tile(ids, (len(visual), 1)))
            for ids in (self._before, self._after)
        )
        return jnp.concatenate([before, visual, after], 1)

    @functools.cached_property
    def _vision_variables(self) -> Params:
        """The vision tower's weights, which are read only if an image is not in the cache."""
        checkpoint, tower = self.checkpoint, "model.vision_model"
        layers = self._vision.shape.num_layers
        params = {
            "patches": transformer.read_patch_embedding(
                checkpoint, f"{tower}.embeddings.patch_embedding"
            ),
            "positions": checkpoint.tensor(f"{tower}.embeddings.position_embedding.weight"),
            "encoder": transformer.read_encoder(checkpoint, f"{tower}.encoder.layers", layers),
            "norm": checkpoint.norm(f"{tower}.post_layernorm"),
            "connector": checkpoint.dense("model.connector.modality_projection.proj"),
        }
        return transformer.with_kernels_in(self.dtype, {"params": params})


def _image_settings(checkpoint: HubModel) -> Params:
    """Reads the image processor's settings, which transformers 5 moved to the processor's file."""
    processor = json.loads(checkpoint.file("processor_config.json").read_bytes())
    return processor.get("image_processor") or json.loads(
        checkpoint.file("preprocessor_config.json").read_bytes()
    )


def _edit(adapter: Adapter | None, visual: Array, start: int) -> llama.Edit | None:
    """Converts an adapter to the decoder's `Edit`, for a suffix that begins at `start`."""
    if adapter is None:
        return None
    return adapter.layer, lambda x: x.at[:, start:].add(adapter.change(x[:, start:], visual))
