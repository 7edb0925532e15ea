"""Starts JAX: connects the hosts, sets up the compile cache, and picks the dtype to compute in."""

import argparse
import contextlib
import contextvars
import logging
import os
import pathlib
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import platformdirs
from jax.experimental import multihost_utils

from input_pipeline.errors import InputError

_CPU_INFO = pathlib.Path("/proc/cpuinfo")
_LEAST_CACHED_SECONDS = 0.3  # Programs that compile faster than this are not kept on disk.


def add_cluster_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the multi-host flags, which differ between hosts and so are not in the config."""
    group = parser.add_argument_group("several hosts (run the same command on each)")
    group.add_argument(
        "--distributed",
        action="store_true",
        help="find the other hosts, on a TPU pod or under Slurm",
    )
    group.add_argument(
        "--coordinator", metavar="HOST:PORT", help="or name host 0, with the next two"
    )
    group.add_argument("--num_processes", type=int, metavar="N")
    group.add_argument("--process_id", type=int, metavar="I", help="from 0")
    group.add_argument(
        "--heartbeat_timeout",
        type=int,
        default=100,
        metavar="SECONDS",
        help="how long a host may be silent before the others stop (default: %(default)s)",
    )


def join_cluster(args: argparse.Namespace) -> None:
    """Connects to the other hosts if the flags ask for it. JAX would otherwise probe the network.

    Args:
        args: The parsed flags of `add_cluster_arguments`.

    Raises:
        InputError: If the flags are incomplete or invalid, or `--distributed` finds no cluster.
    """
    by_hand = (args.coordinator, args.num_processes, args.process_id)
    if args.heartbeat_timeout < 1:
        raise InputError(f"--heartbeat_timeout is {args.heartbeat_timeout}; it must be at least 1.")
    if any(value is not None for value in by_hand):
        if None in by_hand or not 0 <= args.process_id < args.num_processes:
            raise InputError(
                "--coordinator, --num_processes and --process_id go together, "
                "and the id runs from 0 to one less than the number."
            )
        port = re.fullmatch(r".+:([0-9]{1,5})", args.coordinator)
        if not port or not 0 < int(port[1]) < 2**16:
            raise InputError(
                f"--coordinator is {args.coordinator!r}; expected HOST:PORT of host 0."
            )
        is_loopback = args.coordinator.startswith(("127.", "localhost:"))
        jax.distributed.initialize(
            *by_hand,
            cluster_detection_method="deactivate",
            coordinator_bind_address=args.coordinator if is_loopback else None,
            heartbeat_timeout_seconds=args.heartbeat_timeout,
        )
    elif args.distributed:
        try:
            jax.distributed.initialize(
                local_device_ids=_gpu_of_slurm_task(),
                heartbeat_timeout_seconds=args.heartbeat_timeout,
            )
        except ValueError as error:
            raise InputError(
                "--distributed found no TPU pod or Slurm job. "
                "Give --coordinator, --num_processes and --process_id."
            ) from error
    if jax.distributed.is_initialized():
        _connect_devices()
        if jax.process_index() > 0:
            logging.disable(logging.INFO)  # Other hosts log only warnings and errors.


def _gpu_of_slurm_task() -> list[int] | None:
    """JAX would take GPU number SLURM_LOCALID, but with --gpus-per-task a task sees only one."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    is_bound = "SLURM_LOCALID" in os.environ and visible and "," not in visible
    return [0] if is_bound and "JAX_LOCAL_DEVICE_IDS" not in os.environ else None


def _connect_devices() -> None:
    """Runs each kind of collective once, while the hosts are still in step.

    CPU hosts have only 30 s to meet for their first collective, and later on one host may be
    compiling for longer than that.
    """
    multihost_utils.sync_global_devices("joined")
    add = jax.pmap(lambda x: jax.lax.psum(x, "devices"), "devices")
    jax.block_until_ready(add(np.zeros(jax.local_device_count(), np.float32)))


def cache_compiles() -> None:
    """Keeps compiled programs on disk, in `JAX_COMPILATION_CACHE_DIR` or else the user's cache.

    They are executable code, so they are never put in workdirs, which people share.
    """
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update(
            "jax_compilation_cache_dir", str(platformdirs.user_cache_path("crec_jax") / "xla")
        )
    jax.config.update("jax_persistent_cache_min_compile_time_secs", _LEAST_CACHED_SECONDS)


class Target(NamedTuple):
    """The kind of device that programs are traced for."""

    platform: str  # "cpu", "gpu" or "tpu".
    compute_capability: str = ""  # Of a GPU only, such as "7.5" for a T4.


_assumed: contextvars.ContextVar[Target | None] = contextvars.ContextVar("target", default=None)


def target() -> Target:
    """Describes the default device. Code that branches on the device asks here, for `assuming`."""
    if assumed := _assumed.get():
        return assumed
    device = jax.local_devices()[0]
    return Target(device.platform, getattr(device, "compute_capability", ""))


@contextlib.contextmanager
def assuming(device: Target) -> Iterator[None]:
    """Makes `target` return `device`, so that programs can be traced for absent hardware."""
    token = _assumed.set(device)
    try:
        yield
    finally:
        _assumed.reset(token)


def has_bfloat16() -> bool:
    """Returns whether the default device has bfloat16 arithmetic. Others convert to float32."""
    platform, capability = target()
    if platform == "cpu":
        flags = _CPU_INFO.read_text().split() if _CPU_INFO.exists() else []
        return "avx512_bf16" in flags or "amx_bf16" in flags
    major = capability.partition(".")[0]
    return not major.isdigit() or int(major) >= 8  # Only NVIDIA's cards give a number.


def compute_dtype(name: str) -> jnp.dtype:
    """Resolves the dtype of the activations. Parameters and losses are always float32.

    Args:
        name: The value of `config.dtype`. "auto" is bfloat16 on an accelerator that has it, and
            float32 elsewhere.

    Returns:
        The dtype.
    """
    if name == "auto":
        name = "bfloat16" if target().platform != "cpu" and has_bfloat16() else "float32"
    return jnp.dtype(name)
