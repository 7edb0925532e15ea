"""Starting JAX: the other hosts, the compile cache, and the type to compute in."""

import argparse
import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import platformdirs
from jax.experimental import multihost_utils

from input_pipeline.errors import InputError


def add_cluster_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that differ from host to host, and so are no part of the config."""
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
    """Connects to the other hosts, only when asked to: JAX would otherwise probe the network."""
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
            jax.distributed.initialize(heartbeat_timeout_seconds=args.heartbeat_timeout)
        except ValueError as error:
            raise InputError(
                "--distributed found no TPU pod or Slurm job. "
                "Give --coordinator, --num_processes and --process_id."
            ) from error
    if jax.distributed.is_initialized():
        _connect_devices()
        if jax.process_index() > 0:
            logging.disable(logging.INFO)  # Host 0 speaks for all, unless something is wrong.


def _connect_devices() -> None:
    """Runs each kind of collective once, while the hosts are still in step.

    CPU hosts get only 30 s to meet for the first one, and later one may be compiling for longer.
    """
    multihost_utils.sync_global_devices("joined")
    add = jax.pmap(lambda x: jax.lax.psum(x, "devices"), "devices")
    jax.block_until_ready(add(np.zeros(jax.local_device_count(), np.float32)))


def cache_compiles() -> None:
    """Keeps compiled programs on disk, unless JAX_COMPILATION_CACHE_DIR already says where.

    They are code, so they stay with the user and out of workdirs, which people pass around.
    """
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update(
            "jax_compilation_cache_dir", str(platformdirs.user_cache_path("crec_jax") / "xla")
        )
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)


def compute_dtype(name: str) -> jnp.dtype:
    """The type of activations. Parameters and losses are always float32."""
    if name == "auto":
        name = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return jnp.dtype(name)
