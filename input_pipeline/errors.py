"""The one exception that means "the user can fix this"."""

import reprlib
from collections.abc import Callable, Iterable

_LINE = 100


class InputError(ValueError):
    """A mistake in a file, flag or query. The command line prints it without a traceback."""


def brief(value: object, show: Callable[[object], str] = repr) -> str:
    """At most a line of a user's value, for a message."""
    # A list may be too long, or nested too deeply, for `repr`.
    shown = show(value[: 2 * _LINE]) if isinstance(value, str) else reprlib.repr(value)
    shown = shown.replace("\n", " ")
    return shown if len(shown) <= _LINE else f"{shown[: _LINE - 3]}..."


def some_of(items: Iterable[object], limit: int = 5) -> str:
    """Lists the first few items for a message, and counts the rest."""
    names = [str(item) for item in items]
    names[:limit] = [n if len(n) <= 3 * _LINE else brief(n, str) for n in names[:limit]]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
