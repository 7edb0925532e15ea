"""The one exception that means "the user can fix this"."""

from collections.abc import Iterable


class InputError(ValueError):
    """A mistake in a file, flag or query. The command line prints it without a traceback."""


def some_of(items: Iterable[object], limit: int = 5) -> str:
    """Lists the first few items for a message, and counts the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
