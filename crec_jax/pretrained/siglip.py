"""SigLIP (Zhai et al. 2023) and SigLIP 2 (Tschannen et al. 2025), opened up to embed any region."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import sentencepiece
import tokenizers
from jaxtyping import Array, DTypeLike, Float, Int, UInt8

from crec_jax.pretrained import transformer
from crec_jax.pretrained.hub import HubModel, Params
from crec_jax.pretrained.transformer import Encoder, Shape

END = "</s>"  # It also pads.
_GEMMA_END, _GEMMA_PAD = "<eos>", "<pad>"  # SigLIP 2 has Gemma's tokenizer.

# The published configs leave out whatever equals these.
_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
    "image_size": 224,
    "patch_size": 16,
    "vocab_size": 32000,
}


class ImageTower(nn.Module):
    """Embeds regions of a square of `grid` x `grid` patches, in one pass over the photo."""

    shape: Shape
    patch: int
    grid: int

    def __call__(
        self, pixels: UInt8[Array, "B H W 3"], regions: Float[Array, "B N T"]
    ) -> Float[Array, "B N C"]:
        return self.pool(self.tokens(pixels), regions)

    def setup(self) -> None:
        width = self.shape.width
        self.patches = nn.Dense(width)
        self.positions = self.param("positions", nn.initializers.zeros, (self.grid**2, width))
        self.encoder = Encoder(self.shape)
        self.last_norm = nn.LayerNorm(self.shape.epsilon)
        self.probe = self.param("probe", nn.initializers.zeros, (1, 1, width))
        self.query, self.key, self.value, self.out = (nn.Dense(width) for _ in range(4))
        self.mlp_norm = nn.LayerNorm(self.shape.epsilon)
        self.up, self.down = nn.Dense(self.shape.mlp_width), nn.Dense(width)

    def tokens(self, pixels: UInt8[Array, "B H W 3"]) -> Float[Array, "B T C"]:
        """One feature per patch."""
        x = self.patches(transformer.cut_patches(pixels / 127.5 - 1, self.patch))
        return self.last_norm(self.encoder(x + self.positions))

    def pool(
        self, tokens: Float[Array, "B T C"], regions: Float[Array, "B N T"], focus: float = 1.0
    ) -> Float[Array, "B N C"]:
        """Unit-length embeddings. A region weighs each patch; all ones is SigLIP's own pooling.

        `focus` scales the learnt attention: at 0 the region alone decides the weights.
        """
        heads = (*tokens.shape[:2], self.shape.num_heads, -1)
        logits = (self.query(self.probe) * self.key(tokens)).reshape(heads)
        # Every region has the same probe, and so the same attention but for its own weights.
        attention = nn.softmax(focus * logits.sum(-1) / logits.shape[-1] ** 0.5, 1)
        values = attention[..., None] * self.value(tokens).reshape(heads)
        x = jnp.einsum("bnt,bthc->bnhc", regions, values) / (regions @ attention)[..., None]
        x = self.out(jax.lax.collapse(x, 2))
        x += self.down(transformer.ACTIVATIONS[self.shape.activation](self.up(self.mlp_norm(x))))
        return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


class TextTower(nn.Module):
    """Unit-length text embeddings, read from the last of `max_tokens` places.

    SigLIP attends to its padding, so even one word costs every place. `places` picks some of them
    instead, and `counts` says how many each stands for.
    """

    shape: Shape
    vocabulary_size: int
    max_tokens: int

    @nn.compact
    def __call__(
        self,
        ids: Int[Array, "B max_tokens"],
        places: Sequence[int] | None = None,
        counts: Sequence[int] | None = None,
    ) -> Float[Array, "B C"]:
        width = self.shape.width
        positions = self.param("positions", nn.initializers.zeros, (self.max_tokens, width))
        x = nn.Embed(self.vocabulary_size, width, name="embed")(ids) + positions
        x = x if places is None else x[:, np.array(places)]
        mask = None if counts is None else jnp.array(counts)[None, None]
        x = Encoder(self.shape, name="encoder")(x, mask)
        x = nn.Dense(width, name="head")(nn.LayerNorm(self.shape.epsilon, name="norm")(x[:, -1]))
        return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def is_first(checkpoint: HubModel) -> bool:
    """Whether it is SigLIP and not SigLIP 2, whose config differs only in its vocabulary."""
    checkpoint.expect("siglip")
    return (_DEFAULTS | checkpoint.config["text_config"])["vocab_size"] == _DEFAULTS["vocab_size"]


def load_image_tower(
    checkpoint: HubModel, dtype: DTypeLike = jnp.float32
) -> tuple[ImageTower, Params]:
    """The image tower and its variables."""
    checkpoint.expect("siglip")
    config = _DEFAULTS | checkpoint.config["vision_config"]
    shape, head = Shape.of(config), "vision_model.head"
    kernels = np.split(checkpoint.tensor(f"{head}.attention.in_proj_weight"), 3)
    biases = np.split(checkpoint.tensor(f"{head}.attention.in_proj_bias"), 3)
    params = {
        "patches": transformer.read_patch_embedding(
            checkpoint, "vision_model.embeddings.patch_embedding"
        ),
        "positions": checkpoint.tensor("vision_model.embeddings.position_embedding.weight"),
        "encoder": transformer.read_encoder(
            checkpoint, "vision_model.encoder.layers", shape.num_layers
        ),
        "last_norm": checkpoint.norm("vision_model.post_layernorm"),
        "probe": checkpoint.tensor(f"{head}.probe"),
        "out": checkpoint.dense(f"{head}.attention.out_proj"),
        "mlp_norm": checkpoint.norm(f"{head}.layernorm"),
        "up": checkpoint.dense(f"{head}.mlp.fc1"),
        "down": checkpoint.dense(f"{head}.mlp.fc2"),
    }
    for name, kernel, bias in zip(("query", "key", "value"), kernels, biases, strict=True):
        params[name] = {"kernel": kernel.T, "bias": bias}
    patch = config["patch_size"]
    tower = ImageTower(shape, patch, config["image_size"] // patch)
    return tower, transformer.with_kernels_in(dtype, {"params": params})


def load_text_tower(
    checkpoint: HubModel, dtype: DTypeLike = jnp.float32
) -> tuple[TextTower, Params]:
    """The text tower and its variables. The table of tokens stays in its file: see `reader`."""
    checkpoint.expect("siglip")
    shape = Shape.of(_DEFAULTS | checkpoint.config["text_config"])
    table = checkpoint.in_place("text_model.embeddings.token_embedding.weight")
    positions = checkpoint.tensor("text_model.embeddings.position_embedding.weight")
    params = {
        "positions": positions,
        "encoder": transformer.read_encoder(
            checkpoint, "text_model.encoder.layers", shape.num_layers
        ),
        "norm": checkpoint.norm("text_model.final_layer_norm"),
        "head": checkpoint.dense("text_model.head"),
    }
    params = transformer.with_kernels_in(dtype, params) | {"embed": {"embedding": table}}
    return TextTower(shape, len(table), len(positions)), {"params": params}


def reader(
    tower: TextTower,
    variables: Params,
    places: Sequence[int] | None = None,
    counts: Sequence[int] | None = None,
) -> Callable[[np.ndarray], Array]:
    """The tower, compiled. Only the rows in use leave its table, which in SigLIP 2 is 0.8 GB."""
    params = dict(variables["params"])
    table = params.pop("embed")["embedding"]

    @jax.jit
    def read(params: Params, rows: Array) -> Any:
        ids = jnp.arange(len(rows)).reshape(-1, tower.max_tokens)
        own = {"params": params | {"embed": {"embedding": rows}}}
        return tower.clone(vocabulary_size=len(rows)).apply(own, ids, places, counts)

    return lambda ids: read(params, table[ids.ravel()])


class Pieces(NamedTuple):
    """A tokenizer, with the ids that end and pad a text."""

    split: Callable[[str], list[int]]
    end: int
    pad: int

    @property
    def is_multilingual(self) -> bool:
        """Whether it is SigLIP 2's, in which a whole word may be of any language."""
        return self.end != self.pad

    def rows(self, texts: Sequence[str], length: int, most: int) -> Int[np.ndarray, "B length"]:
        """Each text's first `most` pieces, an end, and padding."""
        rows = (self.split(text)[:most] for text in texts)
        return np.array([(*row, self.end, *[self.pad] * (length - len(row) - 1)) for row in rows])


def load_pieces(checkpoint: HubModel) -> Pieces:
    """SigLIP 2's tokenizer.json takes seconds to load, so its SentencePiece model comes first."""
    if (path := checkpoint.folder / "tokenizer.model").is_file():
        model = sentencepiece.SentencePieceProcessor(model_file=str(path))
        return Pieces(model.encode, model.eos_id(), model.pad_id())
    tokenizer = load_tokenizer(checkpoint)
    ids = tokenizer.get_vocab()
    end, pad = (ids[_GEMMA_END], ids[_GEMMA_PAD]) if _GEMMA_END in ids else (ids[END], ids[END])
    return Pieces(lambda text: tokenizer.encode(text, add_special_tokens=False).ids, end, pad)


def load_tokenizer(checkpoint: HubModel) -> tokenizers.Tokenizer:
    """SigLIP's tokenizer, without padding."""
    tokenizer = tokenizers.Tokenizer.from_file(str(checkpoint.file("tokenizer.json")))
    tokenizer.no_padding()
    return tokenizer
