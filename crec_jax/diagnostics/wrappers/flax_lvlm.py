"""Wraps a vision-language model in Flax, with or without a trained adapter, for diagnosis."""

import functools
import hashlib
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from PIL import Image

from crec_jax.diagnostics import afc
from crec_jax.diagnostics.attribution import Features, Probe, grid_regions
from crec_jax.diagnostics.lvlm.host import Host, adapted_ids
from crec_jax.diagnostics.wrappers.protocol import GREY, Span, split_tokens
from crec_jax.pretrained.hub import Params
from crec_jax.pretrained.llama import in_float32
from crec_jax.pretrained.transformer import Adapter, pad_ids
from input_pipeline.records import Photo

# A decoding step is limited by reading the weights, so a batch costs little more than one row.
_BATCH_SIZE = 8


class FlaxLvlm:
    """Implements `TextModel`, `Attributable` and `HasSlots`, attributing to the visual tokens."""

    def __init__(self, model: Host, adapter: Adapter | None = None) -> None:
        self._model, self._adapter = model, adapter
        self._jacobian = jax.jit(jax.jacrev(functools.partial(_scores, model), has_aux=True))

    def with_adapter(self, adapter: Adapter) -> "FlaxLvlm":
        """Returns the same model with another adapter. The two share their compiled programs."""
        other = FlaxLvlm(self._model, adapter)
        other._jacobian = self._jacobian
        return other

    @functools.cached_property
    def identity(self) -> str:
        """The weights' revision and dtype, and a hash of the tokenizer, configs and adapter."""
        source = self._model.checkpoint
        parts = [path.read_bytes() for path in sorted(source.folder.glob("*.json"))]
        parts += [np.asarray(x).tobytes() for x in jax.tree.leaves(self._adapter)]
        digest = hashlib.sha256(b"".join(parts)).hexdigest()
        layer = self._adapter and self._adapter.layer
        return f"flax {self._model.identity} {layer} {digest}"

    def answer(
        self, images: Sequence[Image.Image], prompts: Sequence[str], max_tokens: int
    ) -> list[str]:
        """See `TextModel.answer`. The last batch is padded, so that one batch size is compiled."""
        visual, answers = [self._model.visual_tokens(image) for image in images], []
        for start in range(0, len(prompts), _BATCH_SIZE):
            rows = np.arange(start, start + _BATCH_SIZE).clip(max=len(prompts) - 1)
            answers += self._model.generate(
                [visual[row] for row in rows],
                [prompts[row] for row in rows],
                max_tokens,
                self._adapter,
            )
        return [self._model.text(ids).strip() for ids in answers[: len(prompts)]]

    def probe(self, image: Image.Image, prompt: str, answer: str, factor: Sequence[Span]) -> Probe:
        """See `Attributable.probe`. A score sums its tokens' log-odds under teacher forcing."""
        model = self._model
        question_ids, answer_ids = model.question_ids(prompt), model.answer_ids(answer)[:-1]
        ids = pad_ids([adapted_ids(model, question_ids, answer_ids)], 0)
        targets = np.array(answer_ids, np.int32)
        if model.is_causal:  # Its answers vary in length, and each shape is compiled separately.
            targets = pad_ids([answer_ids, [0] * (ids.shape[1] // 2)], 0)[0]
        groups = split_tokens(answer_ids, model.text, factor)
        # An answer of factor words alone has no second score, and so needs one backward pass.
        count = 2 if groups[1].any() else 1
        groups = np.pad(groups[:count], [(0, 0), (0, len(targets) - len(answer_ids))])
        inputs = (self._adapter, ids, np.array([len(question_ids) - 1], np.int32), targets, groups)

        def evaluate(
            values: list[np.ndarray], use_float32: bool = False
        ) -> tuple[np.ndarray, list]:
            params = self._float32_params if use_float32 else model.params
            gradients, scores = jax.device_get(self._jacobian(values[0], params, *inputs))
            missing = (0, 2 - count)
            return np.pad(scores, missing), [np.pad(gradients, [missing, (0, 0), (0, 0)])]

        tokens, whole = model.visual_tokens(image), (0, 0, *image.size)
        side = math.isqrt(len(tokens))
        # A summary token stands for the whole image.
        regions = np.vstack([*[whole] * (len(tokens) - side**2), grid_regions(whole, side, side)])
        layer = Features(tokens, self._baseline, regions)
        return Probe([layer], evaluate, functools.partial(evaluate, use_float32=True))

    def slots(self, photo: Photo) -> np.ndarray | None:
        """See `HasSlots.slots`."""
        if not (self._adapter and self._adapter.slots):
            return None
        maps = self._adapter.slots(self._model.visual_tokens(photo.load())[None])[0]
        regions = grid_regions((0, 0, 1, 1), *maps.shape[1:])
        return afc.paint(maps.reshape(len(maps), -1), regions, (1, 1))

    @functools.cached_property
    def _float32_params(self) -> Params:
        return in_float32(self._model.params)

    @functools.cached_property
    def _baseline(self) -> np.ndarray:
        return self._model.visual_tokens(Image.new("RGB", (64, 64), GREY))


def _scores(
    model: Host,
    visual: Float[Array, "N C"],
    params: Params,
    adapter: Adapter | None,
    ids: Int[Array, "1 T"],
    last: Int[Array, " 1"],
    targets: Int[Array, " A"],
    groups: Float[Array, "G A"],
) -> tuple[Array, Array]:
    logits = model.answer_logits(params, visual[None], ids, last, targets[None], adapter)[0]
    is_target = jnp.arange(logits.shape[-1]) == targets[:, None]
    # Log-odds are used because a log-probability and its gradient saturate as the model becomes
    # confident.
    odds = logits.sum(-1, where=is_target) - jax.nn.logsumexp(logits, -1, where=~is_target)
    return groups @ odds, groups @ odds
