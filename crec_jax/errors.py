"""The exceptions that callers may catch."""

from input_pipeline.errors import InputError

__all__ = ["InputError", "Preempted"]


class Preempted(Exception):
    """Training has saved and stopped early, on a signal. The same call resumes it."""
