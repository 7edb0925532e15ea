"""Times the shipped model beside the same detector and verifier in transformers."""

import functools
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from PIL import Image

from crec_jax.benchmark.timing import Spread, seconds_of
from crec_jax.demo import EXAMPLE
from crec_jax.photos.encoders import object_names
from crec_jax.photos.model import PhotosFamily
from crec_jax.photos.verifier import crop_around
from crec_jax.predict import Predictor
from crec_jax.predict.loading import TrainedModel
from crec_jax.pretrained import owlvit
from crec_jax.pretrained.hub import HubModel
from crec_jax.workdir.run import PathLike
from input_pipeline.errors import InputError
from input_pipeline.images import load_image

# Five fit the photo. Of the others, one is nearly right and two are plainly wrong. The verifier,
# which takes most of the time, is asked only about queries that might fit.
QUERIES = (
    "woman in orange suit",
    "the flag",
    "black helmet",
    "model rocket on the right",
    "smiling woman",
    "woman in blue suit",
    "small white car",
    "man holding an umbrella",
)
_MOST_TRIMMED = 24  # Pixels at each edge of the example photo, to make each round's photo new.

_TRANSFORMERS_COMMAND = """
import sys, transformers
detect = transformers.pipeline("zero-shot-object-detection", sys.argv[1])
print(detect(sys.argv[2], candidate_labels=sys.argv[3:], top_k=1, threshold=0))
"""

Works = dict[str, Callable[[], Any]]


def measure_photos(repeats: int = 7, workdir: PathLike | None = None) -> dict[str, Any]:
    """Times each workload. They take turns, so that other load on the machine slows them all.

    `predict` has a new photo and eight phrases that the process hasn't seen. It is compared with
    `transformers_chain`, in which BLIP checks OWL-ViT's best box for each phrase. The rest are
    compared with OWL-ViT alone: `predict_one` has a new photo and one phrase, and
    `predict_same_photo` one new phrase on the last photo. `command` is a whole process that answers
    one phrase, with its compiled programs on disk. Both `encoder` workloads are the image tower and
    its box head, in float32 at the published size.

    Args:
        repeats: The number of timed rounds.
        workdir: A model of the `photos` preset. The default is the shipped one.

    Returns:
        `seconds`, with a median, low and high for each workload, and the `ratios` of this project's
        times to those of transformers.

    Raises:
        InputError: If PyTorch is not installed.
    """
    model = TrainedModel.load(workdir)
    assert isinstance(model.family, PhotosFamily)
    checkpoint = HubModel.named(model.config.photos.owlvit)
    side = checkpoint.config["vision_config"]["image_size"]
    pixels = np.asarray(_photo(0).resize((side, side)))[None]
    verifier = HubModel.named(model.config.photos.verifier)
    works = _transformers(checkpoint, verifier, pixels) | _predictions(model, model.family)
    detector, variables = owlvit.load_detector(checkpoint)
    detect = jax.jit(detector.apply)
    works["encoder"] = lambda: detect(variables, pixels)

    with tempfile.TemporaryDirectory() as folder:
        _photo(0).save(path := f"{folder}/photo.jpg")
        ours = ["-m", "crec_jax.main", "predict", f"--image={path}", f"--query={QUERIES[0]}"]
        ours += [f"--workdir={workdir}"] if workdir else []
        theirs = ["-c", _TRANSFORMERS_COMMAND, str(checkpoint.folder), path, QUERIES[0]]
        for name, words in {"command": ours, "transformers_command": theirs}.items():
            works[name] = functools.partial(_run_python, words)
        rounds = [[seconds_of(work) for work in works.values()] for _ in range(2 + repeats)]
    columns = zip(*rounds[2:], strict=True)  # One round compiles, and one settles the buffers.
    seconds = {name: Spread.of(list(x)) for name, x in zip(works, columns, strict=True)}
    references = {
        "predict": "transformers_chain",
        "predict_one": "transformers_predict",
        "predict_same_photo": "transformers_predict",
        "command": "transformers_command",
        "encoder": "transformers_encoder",
    }
    return {
        "seconds": {name: spread._asdict() for name, spread in seconds.items()},
        "ratios": {
            name: seconds[name].median / seconds[x].median for name, x in references.items()
        },
    }


def _predictions(model: TrainedModel, family: PhotosFamily) -> Works:
    predictor, seeds, phrases = Predictor(model), itertools.count(1), itertools.cycle(QUERIES)
    embeddings = family.features.embeddings
    stored = {name: set(known) for name, known in embeddings.items()}
    photos: list[Image.Image] = []

    def predict(queries: Sequence[str]) -> Any:
        photos[:] = [_photo(next(seeds))]
        return predictor.predict(photos[0], queries)

    def afresh(work: Callable[[], Any]) -> Any:
        for name, known in embeddings.items():
            for text in known.keys() - stored[name] - object_names().keys():
                del known[text]
        return work()

    return {
        "predict": lambda: afresh(lambda: predict(QUERIES)),
        "predict_one": lambda: afresh(lambda: predict(QUERIES[:1])),
        "predict_same_photo": lambda: afresh(lambda: predictor.predict(photos[0], next(phrases))),
    }


def _run_python(words: list[str]) -> None:
    subprocess.run([sys.executable, *words], check=True, capture_output=True)


def _transformers(checkpoint: HubModel, verifier: HubModel, pixels: np.ndarray) -> Works:
    """OWL-ViT is timed without its resizing, tokenizing and post-processing."""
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

    blip = transformers.BlipForQuestionAnswering.from_pretrained(verifier.folder).eval()
    processor, photo = transformers.BlipProcessor.from_pretrained(verifier.folder), _photo(0)

    @torch.inference_mode()
    def chain() -> Any:
        outputs = model(ids, values)
        centres, sides = outputs.pred_boxes[0][outputs.logits[0].argmax(0)].split(2, -1)
        boxes = torch.cat([centres - sides / 2, centres + sides / 2], -1).numpy() * (photo.size * 2)
        return [
            blip.generate(
                **processor(crop_around(photo, box), f"is this {query}?", return_tensors="pt"),
                max_new_tokens=1,
            )
            for box, query in zip(boxes, QUERIES, strict=True)
        ]

    works = {"predict": predict, "chain": chain, "encoder": encode}
    return {f"transformers_{name}": work for name, work in works.items()}


def _photo(seed: int) -> Image.Image:
    """The example photo, trimmed at random, at COCO's usual size."""
    photo, trimmed = load_image(EXAMPLE), np.random.default_rng(seed).integers(0, _MOST_TRIMMED, 4)
    left, top, right, bottom = trimmed.tolist()  # Pillow refuses most of NumPy's number types.
    box = (left, top, photo.width - right, photo.height - bottom)
    return photo.crop(box).resize((640, 480), Image.Resampling.BILINEAR)
