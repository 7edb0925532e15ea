"""The `photos` preset beside transformers' OWL-ViT in PyTorch."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from PIL import Image

from crec_jax.benchmark.timing import Spread, seconds_of
from crec_jax.families.photos.family import PhotosFamily
from crec_jax.inference.workdir import PathLike, TrainedModel
from crec_jax.predict import Predictor
from crec_jax.pretrained import owlvit
from crec_jax.pretrained.hub import Checkpoint
from input_pipeline.errors import InputError

# 3.5 words each, as in RefCOCO, and 24 different words.
QUERIES = (
    "man in red shirt",
    "left dog",
    "woman holding an umbrella",
    "small white car",
    "second zebra from right",
    "chair in front",
    "girl in blue jacket",
    "top left pizza slice",
)

Works = dict[str, Callable[[], Any]]


def measure_photos(repeats: int = 7, workdir: PathLike | None = None) -> dict[str, Any]:
    """Gives `seconds`, a median, low and high for each work, and `ratios` of ours to transformers'.

    `predict` has a new photo and only new words each time; `predict_known_words` has a new photo.
    Both encoders are the image tower and its box head, in float32 at the published size. The works
    take turns, so that a machine's changing load slows them all.
    """
    model = TrainedModel.load(workdir)
    assert isinstance(model.family, PhotosFamily)
    checkpoint = Checkpoint.named(model.config.photos.owlvit)
    side = checkpoint.config["vision_config"]["image_size"]
    pixels = np.asarray(_photo(0).resize((side, side)))[None]
    works = _transformers(checkpoint, pixels) | _predictions(model, model.family)
    detector, variables = owlvit.load_detector(checkpoint)
    detect = jax.jit(detector.apply)
    works["encoder"] = lambda: detect(variables, pixels)

    rounds = [[seconds_of(work) for work in works.values()] for _ in range(2 + repeats)]
    columns = zip(*rounds[2:], strict=True)  # One round compiles, and one settles the buffers.
    seconds = {name: Spread.of(list(x)) for name, x in zip(works, columns, strict=True)}
    rivals = {
        "predict": "transformers_predict",
        "predict_known_words": "transformers_predict",
        "encoder": "transformers_encoder",
    }
    return {
        "seconds": {name: spread._asdict() for name, spread in seconds.items()},
        "ratios": {name: seconds[name].median / seconds[x].median for name, x in rivals.items()},
    }


def _predictions(model: TrainedModel, family: PhotosFamily) -> Works:
    predictor, seeds = Predictor(model), itertools.count(1)

    def predict() -> Any:
        return predictor.predict(_photo(next(seeds)), QUERIES)

    def predict_afresh() -> Any:
        family.featurizer.words.clear()
        return predict()

    return {"predict": predict_afresh, "predict_known_words": predict}


def _transformers(checkpoint: Checkpoint, pixels: np.ndarray) -> Works:
    """The model alone is timed, without its resizing, tokenizing and post-processing."""
    try:
        import torch
    except ImportError as error:
        raise InputError("This comparison needs PyTorch: pip install '.[torch]'.") from error
    import transformers

    model = transformers.OwlViTForObjectDetection.from_pretrained(checkpoint.folder).eval()
    ids = torch.tensor(owlvit.tokenize(owlvit.load_tokenizer(checkpoint), QUERIES, 16))
    values = torch.tensor((pixels / 255 - owlvit.MEAN) / owlvit.STD).float()
    values = values.permute(0, 3, 1, 2).contiguous()

    @torch.inference_mode()
    def predict() -> Any:
        return model(ids, values).logits.numpy()

    @torch.inference_mode()
    def encode() -> Any:
        grid = model.image_embedder(values)[0]
        return model.box_predictor(grid.flatten(1, 2), grid).numpy()

    return {"transformers_predict": predict, "transformers_encoder": encode}


def _photo(seed: int) -> Image.Image:
    """Smooth blobs of colour, at COCO's usual size."""
    blobs = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
    return Image.fromarray(blobs).resize((640, 480), Image.Resampling.BILINEAR)
