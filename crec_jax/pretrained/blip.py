"""BLIP's visual question answering model (Li et al. 2022).

A ViT encodes the image, a BERT with cross-attention encodes the question, and a second BERT
decodes the answer.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from jaxtyping import Array, DTypeLike, Float, Int, UInt8
from PIL import Image

from crec_jax.pretrained import transformer
from crec_jax.pretrained.hub import HubModel, Params
from crec_jax.pretrained.owlvit import MEAN, STD
from crec_jax.pretrained.transformer import Encoder, Memory, MemoryProjection, Shape

MODEL_TYPE = "blip"
# The questions about one image are packed end to end into a sequence of one of these lengths.
# Each length is compiled separately, and a longer question is cut to the last.
_PACKED_LENGTHS = (24, 64)
# The decoder runs on this many tokens: the start of each question's answer, or one whole answer.
_DECODER_LENGTH = 8
_BICUBIC_COEFFICIENT = -0.75  # PyTorch's, with which transformers resizes position embeddings.

_QUESTION_TOWER, _ANSWER_TOWER = "text_encoder", "text_decoder.bert"
_OUTPUT_HEAD = "text_decoder.cls.predictions"
_TABLES = ("word", "position")


class Packed(NamedTuple):
    """Several texts in one sequence. Attention never crosses from one to another."""

    embedded: Float[np.ndarray, "T C"]  # Each token's embedding plus that of its position.
    texts: Int[np.ndarray, " T"]  # The index of each token's text, or -1 for padding.


class ImageEncoder(nn.Module):
    """Encodes an image into a summary token, followed by a token for each patch."""

    shape: Shape
    patch: int

    @nn.compact
    def __call__(self, pixels: UInt8[Array, "1 H W 3"]) -> Float[Array, "1 N C"]:
        width = self.shape.width
        x = (pixels / 255 - jnp.array(MEAN)) / jnp.array(STD)
        x = nn.Dense(width, name="patches")(transformer.cut_patches(x, self.patch))
        x = jnp.concatenate([self.param("summary", nn.initializers.zeros, (1, 1, width)), x], 1)
        x += self.param("positions", nn.initializers.zeros, x.shape[1:])
        return nn.LayerNorm(self.shape.epsilon, name="norm")(Encoder(self.shape, name="encoder")(x))


class Answerer(nn.Module):
    """The question encoder and the answer decoder, without their embeddings and output layer."""

    shape: Shape

    def setup(self) -> None:
        shape = self.shape
        self.image_memory, self.question_memory = MemoryProjection(shape), MemoryProjection(shape)
        self.question_norm, self.encoder = nn.LayerNorm(shape.epsilon), Encoder(shape)
        self.answer_norm, self.decoder = nn.LayerNorm(shape.epsilon), Encoder(shape)
        self.transform, self.transform_norm = nn.Dense(shape.width), nn.LayerNorm(shape.epsilon)

    def __call__(
        self, image: list[Memory], questions: Packed, answers: Packed
    ) -> Float[Array, "A C"]:
        """Gives the decoder's state after each token of the answers, ready for the output layer."""

        def same_text(first: Packed, second: Packed) -> Any:
            return (first.texts[:, None] == second.texts)[None]

        x = self.embed_questions(jnp.asarray(questions.embedded)[None])
        x = self.encode(x, same_text(questions, questions), image)
        memories = self.remember_questions(x, same_text(answers, questions))
        embedded = jnp.asarray(answers.embedded)[None]
        return self.decode(embedded, same_text(answers, answers), memories)[0]

    def remember_image(self, visual: Float[Array, "B N C"]) -> list[Memory]:
        """Projects the visual tokens to the keys and values of each block of the encoder."""
        return self.image_memory(visual)

    def embed_questions(self, embedded: Float[Array, "B T C"]) -> Float[Array, "B T C"]:
        """Turns the sums of word and position embeddings into the input of the first block."""
        return self.question_norm(embedded)

    def encode(
        self, x: Float[Array, "B T C"], mask: Any, image: Sequence[Memory], first: int = 0
    ) -> Float[Array, "B T C"]:
        """Runs one block of the question encoder for each memory, from block `first`."""
        return self.encoder(x, mask, image, first)

    def remember_questions(self, encoded: Float[Array, "B T C"], mask: Any) -> list[Memory]:
        """Projects the encoder's output to the keys and values of each block of the decoder."""
        return self.question_memory(encoded, mask)

    def decode(
        self, embedded: Float[Array, "B A C"], mask: Any, questions: Sequence[Memory]
    ) -> Float[Array, "B A C"]:
        """Runs the decoder, in which a token sees only the earlier ones that `mask` allows."""
        causal = mask & jnp.tri(embedded.shape[1], dtype=bool)[None]
        x = self.transform(self.decoder(self.answer_norm(embedded), causal, questions))
        return self.transform_norm(transformer.ACTIVATIONS[self.shape.activation](x))


class Parts:
    """The modules, weights and tokenizer of a checkpoint."""

    def __init__(self, checkpoint: HubModel, side: int, dtype: DTypeLike = jnp.float32) -> None:
        """Reads the text towers. The image encoder is read when it is first needed.

        Args:
            checkpoint: A `BlipForQuestionAnswering` model.
            side: Images are stretched to a square of this many pixels. It is rounded down to
                whole patches, and the position embeddings are interpolated to fit.
            dtype: The type in which the blocks' matrices multiply.

        Raises:
            InputError: The checkpoint is another kind of model, or lacks a weight.
        """
        checkpoint.expect(MODEL_TYPE)
        self.checkpoint, self.dtype = checkpoint, jnp.dtype(dtype)
        vision, text = checkpoint.config["vision_config"], checkpoint.config["text_config"]
        self.answerer = Answerer(dataclasses.replace(Shape.of(text), norm_first=False))
        self._image_encoder = ImageEncoder(Shape.of(vision), vision["patch_size"])
        self.side = side // vision["patch_size"] * vision["patch_size"]
        self.tokenizer = tokenizers.Tokenizer.from_file(str(checkpoint.file("tokenizer.json")))
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.start, self.end = text["bos_token_id"], text["sep_token_id"]
        # These tables stay in the file, and only the rows that are used are read.
        self.question_tables, self.answer_tables = (
            [checkpoint.in_place(f"{tower}.embeddings.{x}_embeddings.weight") for x in _TABLES]
            for tower in (_QUESTION_TOWER, _ANSWER_TOWER)
        )
        # `save_pretrained` leaves out the output layer, which is tied to the word embeddings.
        output = f"{_OUTPUT_HEAD}.decoder.weight"
        self.output = checkpoint.in_place(output) if output in checkpoint else self.answer_tables[0]
        self.output_bias = checkpoint.tensor(f"{_OUTPUT_HEAD}.bias")
        params = _read_answerer(checkpoint, self.answerer.shape)
        self.variables = transformer.with_kernels_in(dtype, {"params": params})

    def encode_image(self, image: Image.Image) -> Float[Array, "1 N C"]:
        """Returns the visual tokens of an RGB image."""
        pixels = image.resize((self.side, self.side), Image.Resampling.BICUBIC)
        return self._encode_pixels(np.asarray(pixels)[None])

    @functools.cached_property
    def _encode_pixels(self) -> Callable[[np.ndarray], Array]:
        module = self._image_encoder
        params = _read_image_encoder(self.checkpoint, module, self.side // module.patch)
        variables = transformer.with_kernels_in(self.dtype, {"params": params})
        return functools.partial(jax.jit(module.apply), variables)


class Blip(Parts):
    """The pretrained model. An image is encoded once, and then answers any number of questions."""

    def __init__(self, checkpoint: HubModel, side: int, dtype: DTypeLike = jnp.float32) -> None:
        super().__init__(checkpoint, side, dtype)
        self.tokenizer.enable_truncation(_PACKED_LENGTHS[-1])
        self._apply = jax.jit(self.answerer.apply, static_argnames="method")

    def encode(self, image: Image.Image) -> list[Memory]:
        """Encodes an RGB image, for `answer_logits` and `answer`."""
        return self._apply(self.variables, self.encode_image(image), method="remember_image")

    def answer_logits(
        self, image: list[Memory], questions: Sequence[str], choices: Sequence[str]
    ) -> Float[np.ndarray, "Q K"]:
        """Scores one-word answers to questions about an image.

        Args:
            image: The result of `encode`.
            questions: Questions in English.
            choices: The answers, such as "yes" and "no". Each is scored by its first token.

        Returns:
            The logit of each choice for each question.
        """
        states = []
        for group in _groups([self.tokenizer.encode(question).ids for question in questions]):
            states += list(self._states(image, group, [[self.start]] * len(group))[: len(group)])
        ids = [self.tokenizer.encode(x, add_special_tokens=False).ids[0] for x in choices]
        return np.array(states) @ self.output[ids].T + self.output_bias[ids]

    def answer(self, image: list[Memory], question: str) -> str:
        """Returns the greedy answer to a question about an image from `encode`, in a few words."""
        asked, ids = [self.tokenizer.encode(question).ids], [self.start]
        while len(ids) <= _DECODER_LENGTH and ids[-1] != self.end:
            state = self._states(image, asked, [ids])[len(ids) - 1]
            ids.append(int((self.output @ state + self.output_bias).argmax()))
        return self.tokenizer.decode(ids[1:])

    def _states(
        self, image: list[Memory], questions: list[list[int]], answers: list[list[int]]
    ) -> Float[np.ndarray, "A C"]:
        length = min(x for x in _PACKED_LENGTHS if x >= sum(map(len, questions)))
        packed_questions = _pack(questions, length, *self.question_tables)
        packed_answers = _pack(answers, _DECODER_LENGTH, *self.answer_tables)
        return np.asarray(self._apply(self.variables, image, packed_questions, packed_answers))


def _groups(rows: Sequence[list[int]]) -> list[list[list[int]]]:
    """Splits the questions' token ids, in order, into as few sequences as will hold them."""
    groups: list[list[list[int]]] = []
    for row in rows:
        is_full = not groups or len(groups[-1]) == _DECODER_LENGTH
        if is_full or sum(map(len, groups[-1])) + len(row) > _PACKED_LENGTHS[-1]:
            groups.append([])
        groups[-1].append(row)
    return groups


def _pack(rows: list[list[int]], length: int, words: np.ndarray, positions: np.ndarray) -> Packed:
    tokens = [(x, at, index) for index, row in enumerate(rows) for at, x in enumerate(row)]
    ids, at, texts = np.array(tokens + [(0, 0, -1)] * (length - len(tokens)), np.int32).T
    return Packed(words[ids] + positions[at], texts)


def _read_image_encoder(checkpoint: HubModel, module: ImageEncoder, grid: int) -> Params:
    def block(prefix: str) -> Params:
        fused = checkpoint.dense(f"{prefix}.self_attn.qkv")
        thirds = (np.split(fused[name], 3, -1) for name in ("kernel", "bias"))
        return {
            name: {"kernel": kernel, "bias": bias}
            for name, kernel, bias in zip(("query", "key", "value"), *thirds, strict=True)
        } | {
            "out": checkpoint.dense(f"{prefix}.self_attn.projection"),
            "up": checkpoint.dense(f"{prefix}.mlp.fc1"),
            "down": checkpoint.dense(f"{prefix}.mlp.fc2"),
            "attention_norm": checkpoint.norm(f"{prefix}.layer_norm1"),
            "mlp_norm": checkpoint.norm(f"{prefix}.layer_norm2"),
        }

    embeddings, blocks = "vision_model.embeddings", range(module.shape.num_layers)
    return {
        "patches": transformer.read_patch_embedding(checkpoint, f"{embeddings}.patch_embedding"),
        "summary": checkpoint.tensor(f"{embeddings}.class_embedding"),
        "positions": _resized(checkpoint.tensor(f"{embeddings}.position_embedding")[0], grid),
        "encoder": {f"block{i}": block(f"vision_model.encoder.layers.{i}") for i in blocks},
        "norm": checkpoint.norm("vision_model.post_layernorm"),
    }


def _read_answerer(checkpoint: HubModel, shape: Shape) -> Params:
    return {
        "question_norm": checkpoint.norm(f"{_QUESTION_TOWER}.embeddings.LayerNorm"),
        "encoder": _read_text_blocks(checkpoint, _QUESTION_TOWER, shape),
        "image_memory": _read_memory_projection(checkpoint, _QUESTION_TOWER, shape),
        "question_memory": _read_memory_projection(checkpoint, _ANSWER_TOWER, shape),
        "answer_norm": checkpoint.norm(f"{_ANSWER_TOWER}.embeddings.LayerNorm"),
        "decoder": _read_text_blocks(checkpoint, _ANSWER_TOWER, shape),
        "transform": checkpoint.dense(f"{_OUTPUT_HEAD}.transform.dense"),
        "transform_norm": checkpoint.norm(f"{_OUTPUT_HEAD}.transform.LayerNorm"),
    }


def _read_text_blocks(checkpoint: HubModel, tower: str, shape: Shape) -> Params:
    prefix = f"{tower}.encoder.layer"
    blocks = transformer.read_encoder(checkpoint, prefix, shape.num_layers, transformer.BERT_NAMES)
    for index, block in enumerate(blocks.values()):
        cross = f"{prefix}.{index}.crossattention"
        block["cross_query"] = checkpoint.dense(f"{cross}.self.query")
        block["cross_out"] = checkpoint.dense(f"{cross}.output.dense")
        block["cross_norm"] = checkpoint.norm(f"{cross}.output.LayerNorm")
    return blocks


def _read_memory_projection(checkpoint: HubModel, tower: str, shape: Shape) -> Params:
    prefix = f"{tower}.encoder.layer"
    return {
        f"block{index}_{name}": checkpoint.dense(f"{prefix}.{index}.crossattention.self.{name}")
        for index in range(shape.num_layers)
        for name in ("key", "value")
    }


def _resized(positions: Float[np.ndarray, "G C"], grid: int) -> Float[np.ndarray, "T C"]:
    """Interpolates the patches' position embeddings bicubically, as transformers does.

    `jax.image.resize` has another cubic kernel and treats the edges differently.
    """
    trained, a = math.isqrt(len(positions) - 1), _BICUBIC_COEFFICIENT
    centres = (np.arange(grid) + 0.5) * trained / grid - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    d = abs(centres[:, None] - taps)
    weights = np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    is_tap = taps.clip(0, trained - 1)[..., None] == np.arange(trained)
    matrix = (weights[..., None] * is_tap).sum(1).astype(np.float32)
    return np.concatenate([positions[:1], np.kron(matrix, matrix) @ positions[1:]])
