"""Tells glibc when to keep freed memory, and when to give it back to the system."""

import ctypes
import gc
import importlib.util
import os
import platform

# For `mallopt`: one arena (M_ARENA_MAX), no mapped blocks (M_MMAP_MAX), and no M_TRIM_THRESHOLD.
_MALLOC_OPTIONS = ((-8, 1), (-4, 0), (-1, -1))


def keep_freed_memory() -> None:
    """Makes glibc reuse the memory that a CPU program frees.

    XLA allocates a program's scratch space at every call. By default glibc maps such large blocks
    anew each time, and the page faults then take up to 40% of the call. Only the first arena can
    keep them, so call this before any library has started a thread, which gets an arena of its own.
    Only a command calls it, since it changes the allocator of the whole process for good.
    Nothing changes if JAX has an accelerator's plugin, or if MALLOC_ARENA_MAX asks for more arenas.
    """
    has_plugin = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    is_wanted = os.environ.get("MALLOC_ARENA_MAX", "1") == "1" and not has_plugin
    if is_wanted and platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS:
            ctypes.CDLL(None).mallopt(option, value)


def release_memory() -> None:
    """Returns freed memory to the system. glibc keeps the gigabytes that compiling a step used."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
