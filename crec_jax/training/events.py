"""TensorBoard's event file, built in memory: tensorboardX's writers append, and a bucket can't."""

import struct
from collections.abc import Mapping
from typing import Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c


def header() -> bytes:
    """The record that starts a file."""
    return _framed(Event(file_version="brain.Event:2"))


def record(row: Mapping[str, Any]) -> bytes:
    """A row of `metrics.jsonl` as one event."""
    event = Event(step=row["step"], wall_time=row.get("time", 0))
    for name, value in row.items():
        if name not in ("step", "time"):
            event.summary.value.add(tag=name, simple_value=value)
    return _framed(event)


def _framed(event: Event) -> bytes:
    """TFRecord's framing: the length and the data, each followed by its checksum."""
    data = event.SerializeToString()
    parts = (struct.pack("<Q", len(data)), data)
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
