"""The records that a config names."""

import contextlib
import logging
from collections.abc import Collection

from ml_collections import ConfigDict

from input_pipeline.dataset import Dataset, split_records
from input_pipeline.errors import InputError
from input_pipeline.records import Record
from input_pipeline.sources import read_annotations, read_as_first_release
from input_pipeline.sources.scene_queries import scene_records

logger = logging.getLogger(__name__)


def read_dataset(config: ConfigDict, fingerprint: str | None = None) -> Dataset:
    """The config's records, split for a run. Give the `fingerprint` of a run that resumes."""
    data = config.data
    records = read_records(config)
    if not (fingerprint and data.annotations):
        return split_records(records, data.train_split, data.holdout)
    with contextlib.suppress(InputError):
        dataset = split_records(records, data.train_split, data.holdout)
        if dataset.fingerprint() == fingerprint:
            return dataset
    with contextlib.suppress(InputError):
        rows = read_as_first_release(data.annotations, data.images or None)
        earlier = split_records(rows, data.train_split, data.holdout)
        if earlier.fingerprint() == fingerprint:
            logger.warning(
                "This run began under an earlier release, which read other rows or splits from "
                "these files. It goes on with those; a new --workdir would read them anew."
            )
            return earlier
    return split_records(records, data.train_split, data.holdout)


def read_records(
    config: ConfigDict, scene_splits: Collection[str] = ("train", "val")
) -> list[Record]:
    """The annotations' records; without annotations, those of the built-in scenes."""
    data = config.data
    if data.annotations:
        return read_annotations(data.annotations, data.images or None, data.get("columns"))
    if not config.scenes.train:
        raise InputError(
            "This model is for real photos: give --annotations FILE and --images FOLDER."
        )
    scenes = config.scenes
    shares = {"train": scenes.get("anchor_share", 0.0), "val": 0.0}
    return [
        record
        for split, share in shares.items()
        if split in scene_splits
        for record in scene_records(split, scenes[split], scenes.pairs, scenes.seed, share)
    ]
