"""A folder of Orbax checkpoints, each a tree of NumPy arrays with a few notes."""

import logging
import zlib
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from input_pipeline.errors import InputError

logger = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    """One saved step."""

    step: int
    arrays: dict[str, Any]
    notes: dict[str, Any]


class Checkpoints:
    """Every host makes the same calls. Orbax commits a step by a rename, or in a bucket by a marker.

    Arrays are saved from the host with no device layout, so they load on any topology.
    """

    def __init__(self, directory: epath.Path, keep: int | None = None) -> None:
        """Without `keep`, the folder is only read."""
        self._directory = directory
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep,
            read_only=keep is None,
            create=keep is not None,
            cleanup_tmp_directories=keep is not None,
            # A background save would report its failure only at the next one.
            enable_async_checkpointing=False,
            lightweight_initialize=True,
            save_root_metadata=False,
        )
        is_absent = keep is None and not directory.exists()
        self._manager = None if is_absent else ocp.CheckpointManager(directory, options=options)

    def steps(self) -> list[int]:
        """The committed steps, oldest first."""
        return sorted(self._manager.all_steps()) if self._manager else []

    def save(self, checkpoint: Checkpoint) -> None:
        """Writes the step, and only then drops the oldest."""
        assert self._manager
        step, arrays, notes = checkpoint
        items = ocp.args.Composite(
            arrays=ocp.args.PyTreeSave(arrays),
            notes=ocp.args.JsonSave(notes | {"checksum": _checksum(arrays)}),
        )
        try:
            if step in self._manager.all_steps():  # Damaged, or from before a restart.
                self._manager.delete(step)
            self._manager.save(step, args=items, force=True)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise InputError(
                f"Saving step {step} in {self._directory} failed: {_first_line(error)}\n"
                "The earlier checkpoints are kept. Once that is fixed, the same command resumes."
            ) from error

    def newest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole. Damaged ones are reported and left in place."""
        for step in reversed(self.steps()):
            try:
                return self._restore(step)
            except (
                Exception
            ) as error:  # Damage surfaces as any error of JSON, TensorStore or Orbax.
                logger.warning(
                    "The checkpoint %s is damaged: %s",
                    self._directory / str(step),
                    _first_line(error),
                )
        return None

    def _restore(self, step: int) -> Checkpoint:
        assert self._manager
        items = ocp.args.Composite(arrays=ocp.args.PyTreeRestore(), notes=ocp.args.JsonRestore())
        restored = self._manager.restore(step, args=items)
        arrays, notes = jax.tree.map(np.asarray, restored["arrays"]), restored["notes"]
        if notes.pop("checksum") != _checksum(arrays):
            raise ValueError("its arrays don't match their checksum")
        return Checkpoint(step, arrays, notes)


def _checksum(arrays: dict[str, Any]) -> int:
    """TensorStore doesn't check an array's bytes."""
    checksum = 0
    for leaf in jax.tree.leaves(arrays):
        checksum = zlib.crc32(np.ascontiguousarray(leaf).data, checksum)
    return checksum


def _first_line(error: Exception) -> str:
    return (
        str(error).partition("\n")[0].partition(" [source locations")[0][:400]
        or type(error).__name__
    )
