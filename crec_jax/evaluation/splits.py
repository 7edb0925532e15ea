"""Which rows to evaluate on."""

import copy
from collections.abc import Sequence

import jax
from ml_collections import ConfigDict

from crec_jax.data import read_records
from input_pipeline.dataset import by_split, check_photos
from input_pipeline.errors import InputError, some_of
from input_pipeline.records import Record


def choose_splits(
    config: ConfigDict, annotations: Sequence[str], images: str | None, names: Sequence[str]
) -> dict[str, list[Record]]:
    """The named splits; else all but the training one, or that one if there is no other."""
    source = copy.deepcopy(config)
    if annotations:  # The workdir's folder of photos belongs to its own annotations.
        source.data.update(annotations=tuple(annotations), images="")
    source.data.images = images or source.data.images
    is_scenes = source.scenes.train and not source.data.annotations
    if is_scenes and (unknown := set(names) - {"train", "val"}):
        raise InputError(
            f"No split {some_of(sorted(unknown))} without --annotations: the built-in scenes "
            "have train and val."
        )
    try:
        found = by_split(read_records(source, names or ["val"]))
    except InputError as error:
        if annotations or not source.data.annotations:
            raise
        raise InputError(
            f"{error}\nThat is the data this model was trained with. Name other data, or its "
            "new place, with --annotations and --images."
        ) from error
    others = [name for name in found if name != config.data.train_split]
    names = list(dict.fromkeys(names or others or found))
    if missing := [name for name in names if name not in found]:
        raise InputError(f"The data has no split {some_of(missing)}, only: {some_of(found, 10)}.")
    if not names:
        raise InputError("There are no rows to evaluate: config.scenes.val is 0.")
    for name in names:
        check_photos(found[name], jax.process_index(), jax.process_count())
    return {name: found[name] for name in names}
