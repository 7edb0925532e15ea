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
# What a run records for the steps of a release that did not yet describe its code.
UNKNOWN_CODE = {"version": "", "commit": "", "source": "unknown"}


@functools.cache
def this_code(fusion: str, backbone: str) -> dict[str, str]:
    """Describes the running code.

    Args:
        fusion: The run's `config.model.fusion`.
        backbone: The run's `config.model.backbone`.

    Returns:
        Its "version", its git "commit", which is empty outside a checkout, and a hash of the
        "source" that trains. Unlike the commit, the hash changes with uncommitted edits.
    """
    unused = _unused_parts("fusions", fusion) | _unused_parts("backbones", backbone)
    files = sorted(
        file
        for folder in _TRAINING_CODE
        for file in (_ROOT / folder).rglob("*.py")
        # Editors keep their locks and backups under names that start with a dot.
        if file not in unused and "/." not in file.relative_to(_ROOT).as_posix()
    )
    source = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
    commit = ""
    if (_ROOT / ".git").exists() and shutil.which("git"):
        command = ["git", "-C", str(_ROOT), "rev-parse", "--verify", "--quiet", "HEAD"]
        commit = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return {"version": __version__, "commit": commit, "source": source}


def _unused_parts(folder: str, name: str) -> set[pathlib.Path]:
    """Lists the fusions or backbones other than the named one and those that its file mentions."""
    files = set((_ROOT / "crec_jax/models" / folder).glob("*.py"))
    text = "".join(file.read_text("utf-8") for file in files if file.stem == name)
    return {x for x in files if x.stem not in (name, "__init__") and x.stem not in text}
