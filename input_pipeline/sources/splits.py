"""One spelling for the usual split names."""

import sys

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


def split_name(written: str) -> str:
    """Turns "Train" into "train" and "validation" into "val"; other names stay as they are."""
    name = written.strip()
    return _USUAL.get(name.casefold()) or sys.intern(name)
