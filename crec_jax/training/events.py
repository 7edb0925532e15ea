"""Builds TensorBoard's event file in memory, since a bucket can't be appended to."""

import struct
import textwrap
from collections.abc import Mapping
from typing import Any

from PIL import Image
from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from input_pipeline.images import encode

# TensorBoard groups its charts by the part of a tag before the slash.
_TAGS = {
    "loss": "loss/total",
    "learning_rate": "optimizer/learning_rate",
    "gradient_norm": "optimizer/gradient_norm",
    "stage": "optimizer/stage",
    "queries_per_second": "speed/queries_per_second",
    "data_wait": "speed/data_wait",
}


def header(config: str = "") -> bytes:
    """Returns the records that start a file, with the config's text if one is given."""
    start = _framed(Event(file_version="brain.Event:2"))
    as_code = textwrap.indent(config, "    ")  # TensorBoard reads the text as Markdown.
    return start + _framed(Event(summary=summary.text("config", as_code))) if config else start


def record(row: Mapping[str, Any]) -> bytes:
    """Encodes a row of `metrics.jsonl` as one event. "loss_box" becomes "loss/box", and so on."""
    event = Event(step=row["step"], wall_time=row.get("time", 0))
    for name, value in row.items():
        if name not in ("step", "time"):
            event.summary.value.add(
                tag=_TAGS.get(name, name.replace("_", "/", 1)), simple_value=value
            )
    return _framed(event)


def picture(step: int, image: Image.Image) -> bytes:
    """Encodes the sample picture of a checkpoint as one event."""
    event, data = Event(step=step), encode(image, "JPEG", quality=90)
    encoded = Summary.Image(width=image.width, height=image.height, encoded_image_string=data)
    event.summary.value.add(tag="holdout/samples", image=encoded)
    return _framed(event)


def _framed(event: Event) -> bytes:
    """Frames an event as a TFRecord: its length and its data, each followed by a checksum."""
    data = event.SerializeToString()
    parts = (struct.pack("<Q", len(data)), data)
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
