"""Identifies the code that trains a run, so that runs of different code are not taken for seeds."""

import functools
import hashlib
import pathlib
import shutil
import subprocess

from crec_jax import __version__

_ROOT = pathlib.Path(__file__).parents[2]
# The folders whose code decides what a run learns.
_TRAINING_CODE = (
    "crec_jax/models", "crec_jax/training", "crec_jax/photos", "crec_jax/pretrained",
    "crec_jax/diagnostics/lvlm", "input_pipeline",
)  # fmt: skip


@functools.cache
def this_code() -> dict[str, str]:
    """Describes the running code.

    Returns:
        Its "version", its git "commit", which is empty outside a checkout, and a hash of the
        "source" that trains. Unlike the commit, the hash changes with uncommitted edits.
    """
    files = sorted(file for folder in _TRAINING_CODE for file in (_ROOT / folder).rglob("*.py"))
    source = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
    commit = ""
    if (_ROOT / ".git").exists() and shutil.which("git"):
        command = ["git", "-C", str(_ROOT), "rev-parse", "--verify", "--quiet", "HEAD"]
        commit = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return {"version": __version__, "commit": commit, "source": source}
