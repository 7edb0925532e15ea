"""The records that a config names."""

import logging
from collections.abc import Collection

from ml_collections import ConfigDict

from input_pipeline.dataset import Dataset, split_records
from input_pipeline.errors import InputError
from input_pipeline.records import Record
from input_pipeline.sources import read_annotations
from input_pipeline.sources.scene_queries import scene_records

logger = logging.getLogger(__name__)


def read_dataset(config: ConfigDict, fingerprint: str | None = None) -> Dataset:
    """The config's records, split for a run. Give the `fingerprint` of a run that resumes."""
    records, data = read_records(config), config.data
    dataset = split_records(records, data.train_split, data.holdout)
    if fingerprint in (None, dataset.fingerprint()):
        return dataset
    single = [row for row in records if not row.more_boxes]
    earlier = split_records(single or records, data.train_split, data.holdout)
    if earlier.fingerprint() != fingerprint:
        return dataset
    logger.warning("This run goes on with the rows that an earlier release read for it.")
    return earlier


def read_records(
    config: ConfigDict, scene_splits: Collection[str] = ("train", "val")
) -> list[Record]:
    """The annotations' records; without annotations, those of the built-in scenes."""
    if config.data.annotations:
        return read_annotations(config.data.annotations, config.data.images or None)
    if not config.scenes.train:
        raise InputError(
            "This model is for real photos: give --annotations FILE and --images FOLDER."
        )
    scenes = config.scenes
    return [
        record
        for split in ("train", "val")
        if split in scene_splits
        for record in scene_records(split, scenes[split], scenes.pairs, scenes.seed)
    ]
