"""A model's weights: nested for Flax, and flat everywhere else."""

from collections.abc import Mapping
from typing import Any

from flax import traverse_util

Variables = dict[str, Any]  # Flax collections: "params", and "batch_stats" where there are any.
Weights = dict[str, Any]  # Flat: "params/neck/out/kernel" to its array.

STACKED = "params/heads/"  # Under this path, an array's first axis counts a committee's heads.


def flatten(variables: Mapping[str, Any]) -> Weights:
    """Flax's nested collections as one dictionary."""
    return traverse_util.flatten_dict(dict(variables), sep="/")


def nest(weights: Weights) -> Variables:
    """The inverse of `flatten`."""
    return traverse_util.unflatten_dict(weights, sep="/")


def in_one_head(path: str) -> str:
    """The path that a committee's weight has in a head on its own."""
    return path.replace(STACKED, "params/")
