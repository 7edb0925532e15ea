"""What a reader of a split's scores should be warned of."""

from collections.abc import Collection, Iterator

from ml_collections import ConfigDict

from crec_jax.evaluation.answered import Answered
from input_pipeline.dataset import portable_key

_MANY_UNKNOWN = 0.1  # More than rare words and typos explain.


def caveats(
    split: Answered, config: ConfigDict, training_photos: Collection[str] | None
) -> Iterator[str]:
    """`training_photos` is None for a workdir that doesn't list them."""
    records, limit = split.records, config.data.max_words
    photos = {row.photo for row in records}
    if training_photos is None:
        if records[0].split == config.data.train_split:
            yield "This is the training split. If the model was trained on it, it is flattered."
    elif seen := sum(portable_key(photo) in training_photos for photo in photos):
        yield (
            f"{seen:,} of the {len(photos):,} photos were used in training, going by their id or "
            "file name. These scores flatter the model."
        )
    if cut := sum(len(row.query) > limit for row in records):
        yield f"{cut:,} of the queries were cut to the {limit} words that the model reads."
    words = sum(min(len(row.query), limit) for row in records)
    if (share := 1 - split.predictions.word_mask.sum() / words) > _MANY_UNKNOWN:
        yield f"{share:.0%} of the words are unknown to the model, and so are not checked."
