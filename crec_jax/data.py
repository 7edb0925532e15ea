"""The records that a config names."""

from collections.abc import Collection

from ml_collections import ConfigDict

from input_pipeline.errors import InputError
from input_pipeline.records import Record
from input_pipeline.sources import read_annotations
from input_pipeline.sources.scene_queries import scene_records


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
