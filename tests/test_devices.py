import argparse
import subprocess
import sys
import types

import jax
import pytest

from crec_jax import devices
from crec_jax.errors import InputError

BY_HAND = ["--num_processes=2", "--process_id=1"]


@pytest.fixture
def join(monkeypatch):
    """Gives the calls that would have gone to `jax.distributed.initialize`."""
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *a, **k: calls.append((a, k)))

    def run(*words):
        parser = argparse.ArgumentParser()
        devices.add_cluster_arguments(parser)
        devices.join_cluster(parser.parse_args(words))
        return calls

    return run


def test_no_cluster_is_looked_for_unasked(join):
    assert not join()


def test_distributed_leaves_the_search_to_jax(join):
    assert join("--distributed") == [
        ((), {"local_device_ids": None, "heartbeat_timeout_seconds": 100})
    ]


@pytest.mark.parametrize(
    ("visible", "ids"),
    [("0", [0]), ("3", [0]), ("GPU-5fd4", [0]), ("0,1,2,3", None)],
    ids=["per task, in a cgroup", "per task", "per task, by name", "per node"],
)
def test_a_slurm_task_takes_a_gpu_that_it_can_see(join, monkeypatch, visible, ids):
    """CUDA numbers the visible devices from 0. Given no ids, JAX takes number SLURM_LOCALID."""
    monkeypatch.setenv("SLURM_LOCALID", "3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    ((_, options),) = join("--distributed")
    assert options["local_device_ids"] == ids


@pytest.mark.parametrize(
    ("platform", "capability", "dtype"),
    [
        ("tpu", "", "bfloat16"),
        ("gpu", "7.0", "float32"),  # V100.
        ("gpu", "7.5", "float32"),  # T4.
        ("gpu", "8.0", "bfloat16"),  # A100.
        ("gpu", "10.0", "bfloat16"),  # B200.
    ],
)
def test_auto_is_bfloat16_where_the_accelerator_has_it(monkeypatch, platform, capability, dtype):
    device = types.SimpleNamespace(platform=platform, compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert devices.compute_dtype("auto") == dtype
    assert devices.has_bfloat16() == (dtype == "bfloat16")
    assert devices.compute_dtype("bfloat16") == "bfloat16"


@pytest.mark.parametrize(
    ("flags", "has_it"),
    [("avx2 avx512f", False), ("avx512_bf16 fsrm", True), ("amx_bf16", True), (None, False)],
)
def test_a_processors_bfloat16(monkeypatch, tmp_path, flags, has_it):
    monkeypatch.setattr(devices, "_CPU_INFO", tmp_path / "cpuinfo")
    if flags:
        (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nflags\t\t: fpu {flags}\n")
    with devices.assuming(devices.Target("cpu")):
        assert devices.has_bfloat16() == has_it
        assert devices.compute_dtype("auto") == "float32"


@pytest.mark.parametrize(("host", "bound"), [("127.0.0.1:99", "127.0.0.1:99"), ("node:99", None)])
def test_a_named_coordinator_needs_no_search(join, host, bound):
    ((arguments, options),) = join(f"--coordinator={host}", *BY_HAND)
    assert arguments == (host, 2, 1)
    assert options["cluster_detection_method"] == "deactivate"
    assert options["coordinator_bind_address"] == bound


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (BY_HAND, "go together"),
        (["--coordinator=node:1", "--num_processes=2", "--process_id=2"], "runs from 0"),
        (["--coordinator=node", *BY_HAND], "HOST:PORT"),
        (["--coordinator=node:70000", *BY_HAND], "HOST:PORT"),
        (["--distributed", "--heartbeat_timeout=0"], "at least 1"),
    ],
)
def test_wrong_flags(join, words, message):
    with pytest.raises(InputError, match=message):
        join(*words)


def test_distributed_outside_a_cluster(join, monkeypatch):
    def nothing_found(**_):
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", nothing_found)
    with pytest.raises(InputError, match="no TPU pod or Slurm job"):
        join("--distributed")


def test_a_second_process_loads_what_the_first_compiled(tmp_path):
    script = """
import jax
from crec_jax import devices

devices.cache_compiles()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda event, **_: print(event))
jax.jit(lambda x: x + 1)(1)
"""
    environment = {"HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
        for _ in range(2)
    )
    assert ("cache_hits" in first, "cache_hits" in second) == (False, True)
    assert list(tmp_path.rglob("crec_jax/xla/*"))
