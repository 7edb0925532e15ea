"""A command reuses the memory that it frees, in every thread."""

import os
import platform
import subprocess
import sys
from unittest import mock

import pytest

from crec_jax import memory
from crec_jax.predict import Predictor

# It counts the page faults of a thread that fills 100 MB for the second time, after a command.
PROGRAM = """
import contextlib, resource, sys, threading
from crec_jax.main import main

with contextlib.suppress(SystemExit), contextlib.redirect_stdout(sys.stderr):
    main(["train", "--help"])

def fill():
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        block = b"x" * 100_000_000
        del block
    print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)

for _ in range(4):
    (thread := threading.Thread(target=fill)).start()
    thread.join()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The settings are glibc's.")
def test_a_large_block_is_mapped_once_unless_the_user_asks_for_more_arenas():
    def faults(**more):
        env = {k: v for k, v in os.environ.items() if k != "MALLOC_ARENA_MAX"} | more
        return list(
            map(int, subprocess.check_output([sys.executable, "-c", PROGRAM], env=env).split())
        )

    assert max(faults()) < 10 < min(faults(MALLOC_ARENA_MAX="8"))


def test_loading_a_model_leaves_the_callers_allocator_alone(tiny_workdir, monkeypatch):
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    monkeypatch.setattr(memory, "ctypes", libc := mock.Mock())
    Predictor.load(tiny_workdir)
    assert not libc.CDLL().mallopt.called
