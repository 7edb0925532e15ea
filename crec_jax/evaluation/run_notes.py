"""Describes the run behind an evaluation, so that `compare` can label runs and average seeds."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from etils import epath
from ml_collections import ConfigDict

from crec_jax.config import flat_config

if TYPE_CHECKING:
    from crec_jax.workdir.run import Workdir

# Runs whose configs differ only in these keys are the same experiment, and may be averaged.
_INCIDENTAL = (
    "seed", "data.images", "data.workers", "scenes.val", "eval.", "train.log_every",
    "train.keep_checkpoints", "train.profile_steps",
)  # fmt: skip


def run_metadata(
    config: ConfigDict,
    code: Sequence[Mapping[str, str]],
    progress: Mapping[str, int] | None = None,
    skips_verifier: bool = False,
) -> dict[str, Any]:
    """Describes a run, so that `compare` can tell which runs it may average.

    Args:
        config: The run's config.
        code: The run's `Run.code`.
        progress: What `unfinished_progress` gives for the run.
        skips_verifier: Whether it answered with `--skip_verifier`, which makes it another recipe.

    Returns:
        The entry "run" of a split in `results.json`. It has the "seed", the rest of the "config",
        a hash of that under "recipe", the "code" and, only if training hasn't ended, the progress
        under "unfinished".
    """
    kept = {key: x for key, x in flat_config(config).items() if not key.startswith(_INCIDENTAL)}
    if skips_verifier:
        kept["skip_verifier"] = True
    text = json.dumps(kept, sort_keys=True)
    recipe = hashlib.sha256(text.encode()).hexdigest()[:16]
    note = {"seed": config.seed, "recipe": recipe, "config": json.loads(text), "code": list(code)}
    return note | {"unfinished": dict(progress)} if progress else note


def unfinished_progress(workdir: "Workdir") -> dict[str, int] | None:
    """Tells how far an unfinished run has come.

    Args:
        workdir: The run.

    Returns:
        The step of its newest checkpoint under "steps", and its planned length under
        "total_steps". None if it has finished, or if only its best weights were kept.

    Raises:
        InputError: The folder is no workdir.
    """
    total = sum(workdir.read_run().stage_steps)
    _, saved = workdir.progress()
    return {"steps": max(saved), "total_steps": total} if saved and max(saved) < total else None


def workdir_note(path: epath.Path) -> dict[str, Any] | None:
    """Returns the `run_metadata` of a workdir, or None for another folder."""
    if not (path / "config.json").exists():
        return None
    from crec_jax.workdir.run import Workdir  # It takes seconds to import.

    # A finished run that was extended, and then stopped, still has its earlier results.
    workdir = Workdir(path)
    run = workdir.read_run()
    return run_metadata(run.config, run.code, unfinished_progress(workdir))


def differing_settings(notes: Sequence[Mapping[str, Any] | None]) -> list[dict[str, Any]]:
    """Finds what sets some runs apart, besides their seeds.

    Args:
        notes: The `run_metadata` of each run, or None for a file of answers.

    Returns:
        Each run's value of every config key in which the runs differ. All are empty if the config
        of a run is unknown.
    """
    configs = [(note or {}).get("config", {}) for note in notes]
    keys = dict.fromkeys(key for config in configs for key in config) if all(configs) else {}
    differing = [key for key in keys if any(x.get(key) != configs[0].get(key) for x in configs)]
    return [{key: config.get(key) for key in differing} for config in configs]
