"""One spelling for the usual split names."""

import functools

from input_pipeline.text import split_words

_USUAL = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testa": "testA",
    "testb": "testB",
}


@functools.lru_cache
def split_name(written: str) -> str:
    """Turns "Train" into "train" and "validation" into "val"; other names stay as they are."""
    return _USUAL.get("".join(split_words(written)), written.strip())
