"""Runs the command line in real processes, alone or as a cluster on loopback, with faults.

The processes are forked from a server that has done the slow imports, and has started no backend.
Each keeps a journal of its steps, of the photos that it loads, and of its changes to the workdir.
A `Fault` strikes just before a chosen entry, so it hits the same place on a machine of any speed.
"""

import atexit
import contextlib
import dataclasses
import functools
import json
import logging
import multiprocessing.connection
import os
import pathlib
import re
import resource
import runpy
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time

import jax
from etils import epath
from jax._src import compilation_cache, compiler
from jaxlib import _jax

from crec_jax.training.logs import RunLog
from crec_jax.workdir.checkpoints import Checkpoints
from crec_jax.workdir.saver import Saver
from input_pipeline.pixels import PixelFeaturizer
from tests import tiny

TIMEOUT = 900  # Only so that a hang ends.

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["crec_jax.training.loop", "crec_jax.training.events", "crec_jax.models.build", __name__]
)


@dataclasses.dataclass(frozen=True)
class Fault:
    """Strikes `delay` seconds after the `nth` journal entry that matches `at`."""

    at: str
    what: str = "SIGKILL"  # A signal's name, or "full disk".
    host: int = 0
    nth: int = 1
    delay: float = 0.0


@dataclasses.dataclass(frozen=True)
class Finished:
    status: int  # Negative for a signal.
    stdout: str
    stderr: str
    journal: list[str]
    last_entry: float  # The time of it.
    ended: float | None

    def entries(self, kind):
        return [line.partition(" ")[2] for line in self.journal if line.startswith(f"{kind} ")]


def train(workdir, *flags, hosts=1, devices=1, fault=None):
    """Trains the tiny config, and gives a `Finished` for each host."""
    return run([*tiny.FLAGS, f"--workdir={workdir}", *flags], workdir, hosts, devices, fault)


def run(words, watched, hosts=1, devices=1, fault=None):
    """Runs a command on each host, noting its changes to the folder `watched`."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        cluster = [f"--coordinator=127.0.0.1:{spare.getsockname()[1]}", f"--num_processes={hosts}"]
    with tempfile.TemporaryDirectory() as scratch:
        records = [pathlib.Path(scratch, str(host)) for host in range(hosts)]
        processes = []
        for host, record in enumerate(records):
            flags = [*words, *cluster, f"--process_id={host}"] if hosts > 1 else words
            mine = fault if fault and fault.host == host else None
            arguments = (flags, os.fspath(watched), devices, mine, record)
            processes.append(_CONTEXT.Process(target=_host, args=arguments))
        is_frozen = fault and fault.what == "SIGSTOP"
        ends = _wait(processes, processes[fault.host] if is_frozen else None)
        return [
            Finished(
                process.exitcode,
                record.with_suffix(".out").read_text(),
                record.with_suffix(".err").read_text(),
                record.with_suffix(".journal").read_text().splitlines(),
                record.with_suffix(".journal").stat().st_mtime,
                ends[process.sentinel],
            )
            for process, record in zip(processes, records, strict=True)
        ]


def rewound(source, workdir, step):
    """A copy of a finished run, as if it had died just after saving `step`."""
    shutil.copytree(source, workdir, ignore=shutil.ignore_patterns("best", "results.json", "*.png"))
    for folder in (workdir / "checkpoints").iterdir():
        if int(folder.name) > step:
            shutil.rmtree(folder)
    return workdir


def metrics(workdir):
    """The rows of `metrics.jsonl`, without the columns that depend on the clock."""
    rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    timed = ("time", "queries_per_second", "data_wait")
    return [{name: x for name, x in row.items() if name not in timed} for row in rows]


def outcome(workdir):
    """All that a finished run leaves, in a form that is equal only if it is bit-identical."""

    def is_bookkeeping(path):
        """The lock, and the marks that only a command writes beside its outputs."""
        return path.name == ".claim" or path.match(".*.crec_jax")

    def stored(folder):
        step, arrays, metadata = Checkpoints(epath.Path(workdir / folder)).newest()
        return step, jax.tree.map(lambda x: x.tobytes(), arrays), metadata

    return {
        "files": sorted(path.name for path in workdir.iterdir() if not is_bookkeeping(path)),
        "metrics": metrics(workdir),
        "results": json.loads((workdir / "results.json").read_text()),
        "checkpoint": stored("checkpoints"),
        "best": stored("best"),
    }


def _wait(processes, frozen):
    """When each process ended. The frozen one is killed after the others."""
    ends, deadline = {}, time.monotonic() + TIMEOUT
    try:
        for process in processes:
            process.start()
        awaited = [process.sentinel for process in processes if process is not frozen]
        while waiting := [sentinel for sentinel in awaited if sentinel not in ends]:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            assert ready, f"A host was still running after {TIMEOUT} s."
            ends |= dict.fromkeys(ready, time.time())
    finally:
        for process in processes:
            if process.pid:
                if ends.setdefault(process.sentinel, None) is None:
                    process.kill()
                process.join()
    return ends


def _host(words, watched, devices, fault, record):
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(record.with_suffix(suffix), os.O_WRONLY | os.O_CREAT), descriptor)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # JAX aborts when it loses a host.
    logging.root.handlers.clear()  # One of the server's imports has added its own.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    # Gloo would listen on the address of this machine's name, and JAX has no option for that.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    compiler._cache_write = _cache_on_every_host
    _Journal(record.with_suffix(".journal"), watched, fault).install()
    sys.argv[1:] = words
    try:
        runpy.run_module("crec_jax.main", run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing skips them, and JAX leaves its cluster in one.


def _cache_on_every_host(key, seconds, name, backend, executable, callbacks):
    """JAX stores only host 0's programs, which a CPU host 1 can't use: it would always compile."""
    if seconds > jax.config.jax_persistent_cache_min_compile_time_secs:
        compilation_cache.put_executable_and_time(key, name, executable, backend, int(seconds))


class _Journal:
    def __init__(self, path, watched, fault):
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._watched, self._fault, self._matches = f"{watched}/", fault, 0
        self._lock = threading.RLock()

    def install(self):
        record, view = RunLog.record, PixelFeaturizer.view

        def noted_record(log, step, *rest):
            self.note(f"step {step}")
            if self._fault and self._matches >= self._fault.nth and jax.process_count() > 1:
                time.sleep(2)  # Or the tiny run would be over before the hosts had agreed to stop.
            record(log, step, *rest)

        def noted_view(featurizer, photo, rng, *rest, **options):
            self.note(f"{'train' if rng else 'evaluate'} {photo.key}")
            return view(featurizer, photo, rng, *rest, **options)

        RunLog.record, PixelFeaturizer.view = noted_record, noted_view
        if self._fault and not self._fault.delay:  # Or steps and saves would race to the fault.
            start = Saver.start
            Saver.start = lambda saver, *args: (start(saver, *args), saver.wait())
        sys.addaudithook(self._audit)

    def note(self, entry):
        with self._lock:
            with contextlib.suppress(OSError):  # The disk may be full.
                os.write(self._file, f"{entry}\n".encode())
            if self._fault and re.fullmatch(self._fault.at, entry):
                self._matches += 1
                if self._matches == self._fault.nth and self._fault.delay:
                    threading.Timer(self._fault.delay, self._strike).start()
                elif self._matches == self._fault.nth:
                    self._strike()

    def _strike(self):
        if self._fault.what == "full disk":  # No file may grow past 10 kB.
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, resource.RLIM_INFINITY))
        else:
            os.kill(os.getpid(), signal.Signals[self._fault.what])

    def _audit(self, event, args):
        if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
            verb, path = "write", str(args[0])
        elif event in ("os.mkdir", "os.remove", "os.rmdir", "os.rename"):
            verb, path = event.removeprefix("os."), str(args[event == "os.rename"])
            if verb in ("remove", "rmdir") and args[1] >= 0:  # rmtree names files by their folder.
                path = f"{pathlib.Path(f'/proc/self/fd/{args[1]}').resolve()}/{path}"
        else:
            return
        if path.startswith(self._watched):
            self.note(f"change {verb} {path.removeprefix(self._watched)}")
