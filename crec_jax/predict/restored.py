"""A trained network as a plain Flax module, for use in code of your own."""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from crec_jax.models.interface import Family
from crec_jax.predict.loading import TrainedModel
from crec_jax.predict.predictor import LoadedPhoto, Queries, check_queries
from crec_jax.weights import Variables, nest
from crec_jax.workdir.run import PathLike
from input_pipeline.errors import InputError
from input_pipeline.featurizer import Arrays, View
from input_pipeline.images import ImageLike, load_image
from input_pipeline.text import Words, split_words


@dataclasses.dataclass(frozen=True)
class Preprocessor:
    """Turns a photo and its queries into a network's inputs, as its training did."""

    _family: Family

    def __call__(self, image: ImageLike, queries: Queries) -> tuple[Arrays, Arrays]:
        """Makes a batch of one photo with Q queries.

        Args:
            image: A path, an http(s) URL, bytes, an open file, a PIL image or an RGB array.
            queries: One query, or several. Each is cut to `config.data.max_words` words.

        Returns:
            The arguments `photo` and `query` of `model.apply`. The photo's arrays start with an
            axis of length 1, and the queries' with 1 x Q. `query["word_mask"]` is False for padding
            and for the words that the model doesn't know.

        Raises:
            InputError: The image can't be read, there is no query, or one is empty or too long.
        """
        if not (words := [split_words(text) for text in check_queries(queries)]):
            raise InputError("There is no query; give at least one.")
        arrays = self._view(image, words).arrays, self._family.featurizer.encode(words)
        return jax.tree.map(lambda x: np.asarray(x)[None], arrays)

    def to_photo(self, image: ImageLike, boxes: ArrayLike) -> Float[np.ndarray, "*B 4"]:
        """Moves boxes from the network's canvas to the pixels of the upright photo.

        Args:
            image: The photo that the boxes were predicted on.
            boxes: Any part of `Outputs.boxes`.

        Returns:
            The boxes as x1, y1, x2, y2.
        """
        return self._view(image, []).frame.to_photo(np.asarray(boxes))

    def _view(self, image: ImageLike, queries: list[Words]) -> View:
        photo = LoadedPhoto("image", load_image(image))
        self._family.prepare([photo], queries, store=False)
        return self._family.featurizer.view(photo, None)


class Restored(NamedTuple):
    """A network with its weights. `model.apply(variables, *preprocess(image, queries))` runs it.

    Attributes:
        model: The Flax module. It is a `CRec`, unless the run is of the `photos` preset.
        variables: Its nested collections: "params", and "batch_stats" if it has any.
        preprocess: Makes its inputs.
    """

    model: nn.Module
    variables: Variables
    preprocess: Preprocessor


def restore(workdir: PathLike | None = None) -> Restored:
    """Restores a run's best checkpoint.

    The module is the trained network alone. Unlike `Predictor`, it doesn't parse a query, ask the
    verifier or calibrate its logits.

    Args:
        workdir: A run of `train`: local, gs:// or a name on the hub. By default, the shipped model.

    Returns:
        The module, its variables and its preprocessing.

    Raises:
        InputError: The folder is no workdir, or a file of it is damaged.
    """
    trained = TrainedModel.load(workdir)
    variables: Any = jax.device_put(nest(trained.weights))
    return Restored(trained.family.model, variables, Preprocessor(trained.family))
