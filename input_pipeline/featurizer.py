"""What a model family must provide to turn photos and queries into arrays."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from input_pipeline.boxes import Frame
from input_pipeline.records import Photo
from input_pipeline.text import Words

Arrays = dict[str, np.ndarray]


class View(NamedTuple):
    """One photo as a model sees it."""

    arrays: Arrays
    frame: Frame


class Featurizer(Protocol):
    """Runs in data workers, so it is picklable and uses NumPy alone. Every shape is static.

    One whose `view` loads the photo sets `reads_photos = True`, and the loader fetches them ahead.
    """

    def view(self, photo: Photo, rng: np.random.Generator | None, may_mirror: bool = True) -> View:
        """Augments with `rng`, or not at all without one.

        When the frame is mirrored, the loader swaps left and right in the queries.
        `may_mirror` is off for a photo whose queries would not stay true.
        """

    def encode(self, queries: Sequence[Words]) -> Arrays:
        """One row per query, among them `word_mask`: L booleans, one per word to be weighed."""
