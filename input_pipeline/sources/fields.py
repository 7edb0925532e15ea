"""Typed access to one row of a file, with errors that name the row, the field and the value."""

import contextlib
import reprlib
from typing import Any

from input_pipeline import boxes
from input_pipeline.errors import InputError, some_of


class Fields:
    """One object of a JSON file or a pickle. A null counts as absent."""

    __slots__ = ("origin", "values")

    def __init__(self, values: Any, origin: str) -> None:
        if not isinstance(values, dict):
            raise InputError(
                f"{origin}: expected an object with named fields, not {reprlib.repr(values)}."
            )
        self.values = values
        self.origin = origin

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def __getitem__(self, name: str) -> Any:
        if name not in self.values:
            raise InputError(
                f"{self.origin}: the field {name!r} is missing; "
                f"found {some_of(map(repr, self.values), 10) or 'none'}."
            )
        return self.values[name]

    def wrong(self, name: str, expected: str) -> InputError:
        """The error for a field with a wrong value."""
        return InputError(
            f"{self.origin}: {name} is {reprlib.repr(self[name])}; expected {expected}."
        )

    def integer(self, name: str, allowed: range = range(2**63)) -> int:
        """A whole number, also as 7.0 or "7", which is how data frames and scripts write ids."""
        value = self[name]
        if type(value) is int and value in allowed:
            return value
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            is_number = not isinstance(value, bool) or allowed == range(2)
            if is_number and float(value) == int(value) and int(value) in allowed:
                return int(value)
        limit = f" to {allowed[-1]}" if allowed.stop < 2**63 else ""
        raise self.wrong(name, f"a whole number from {allowed.start}{limit}")

    def optional_integer(self, name: str, allowed: range = range(2**63)) -> int | None:
        """A whole number, or None when the field is absent."""
        return self.integer(name, allowed) if name in self else None

    def text(self, name: str) -> str:
        """A string that isn't blank, without its surrounding spaces."""
        value = self[name]
        if not isinstance(value, str) or not value.strip():
            raise self.wrong(name, "some text")
        return value.strip()

    def items(self, name: str) -> list[Any]:
        """A list."""
        value = self[name]
        if not isinstance(value, list):
            raise self.wrong(name, "a list")
        return value

    def coco_box(self) -> boxes.Box:
        """The corners of `bbox`, which may have no area."""
        if isinstance(self["bbox"], list):
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                return boxes.from_xywh([float(value) for value in self["bbox"]])
        raise self.wrong("bbox", "four numbers: left, top, width and height in pixels")
