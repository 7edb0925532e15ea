"""Folders that TFDS prepared as ArrayRecord, with random access to the photos in them."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import tensorflow_datasets as tfds
from array_record.python.array_record_data_source import ArrayRecordDataSource
from etils import epath
from google.protobuf.message import DecodeError
from tensorflow_datasets.proto import tf_example_pb2

from input_pipeline.errors import InputError
from input_pipeline.sources.photos import NamedPhoto, absolute


class Examples:
    """One split. It is picklable and thread-safe, and opens each shard when first read."""

    def __init__(self, info: tfds.core.DatasetInfo, split: str) -> None:
        self.name = f"{info.data_dir}, split {split}"
        self._source = ArrayRecordDataSource(info.splits[split].file_instructions)

    def __len__(self) -> int:
        return len(self._source)

    def read(self, index: int) -> Mapping[str, Any]:
        """The fields of one `tf.train.Example`. TFDS's own parser would decode every image."""
        try:
            return tf_example_pb2.Example.FromString(self._source[index]).features.feature
        except (RuntimeError, IndexError, DecodeError) as error:
            raise InputError(
                f"Can't read example {index} of {self.name}: {error}. "
                "The folder is incomplete or damaged; copy or prepare it again."
            ) from error


@dataclasses.dataclass(frozen=True, eq=False)
class StoredPhoto(NamedPhoto):
    """A photo in the `image` field of an example."""

    examples: Examples
    index: int

    def read(self) -> bytes:
        return self.examples.read(self.index)["image"].bytes_list.value[0]

    @property
    def name(self) -> str:
        return f"photo {self.written or self.key} in {self.examples.name}"


def read_info(folder: epath.Path) -> tfds.core.DatasetInfo:
    """The description of the data set in a folder, which must allow random access."""
    try:
        info = tfds.builder_from_directory(absolute(os.fspath(folder))).info
    except Exception as error:  # TFDS has no error type of its own for damaged metadata.
        raise InputError(f"Can't read the TFDS data set in {folder}: {error}") from error
    if info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
        raise InputError(
            f"{folder} is not stored as ArrayRecord, and TFRecord can't be read without "
            "TensorFlow. Prepare it with `tfds build --file_format=array_record`."
        )
    return info
