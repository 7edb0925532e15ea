"""The command line: `python -m crec_jax.main [COMMAND] [FLAGS]`."""

import argparse
import gc
import importlib
import logging
import os
import re
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable, Sequence

from crec_jax import __version__, memory
from crec_jax.errors import InputError, Preempted
from input_pipeline.transient import TransientError, transient_errors

PROGRAM = "python -m crec_jax.main"
# EX_TEMPFAIL, after a preemption or a bucket's passing failure. The launchers then run again.
EXIT_PREEMPTED = 75
EXIT_INTERRUPTED = 130

# These libraries log a failure with its traceback, and then raise it. `main` reports it once.
_LOGGERS_OF_RAISED_ERRORS = ("absl", "gcsfs")
# The number of allocations between garbage collections. Python's default of 700 slows imports.
_GC_THRESHOLD = 50_000
_RESEND_SECONDS = 0.05  # The wait before a Ctrl-C that Python dropped is sent again.

# Each command's purpose, and example flags.
COMMANDS = {
    "train": (
        "train or resume a model (the default)",
        "--config=configs/crec.py --workdir=runs/scenes",
    ),
    "sweep": (
        "train and compare several settings",
        "--sweep=table9 --seeds=3 --workdir=runs/table9",
    ),
    "evaluate": (
        "score a model and write a report",
        "--workdir=runs/scenes --output=runs/scenes/report",
    ),
    "predict": (
        "box a phrase, or name its wrong word",
        '--image=photo.jpg --query="man in red shirt"',
    ),
    "compare": (
        "set evaluations side by side",
        "runs/first runs/second",
    ),
    "demo": ("try a model on a web page", "--workdir=runs/mine"),
    "download": ("fetch and pack the paper's data", "--output=data"),
    "convert": (
        "write annotations for another trainer",
        "--annotations=export.json --images=photos --to=yolo --output=dataset",
    ),
    "generate": (
        "make counterfactual pairs",
        "--annotations=refcoco.json --split=train --output=pairs.json",
    ),
    "pack": (
        "pack photos and records as ArrayRecord",
        "--annotations=pairs.json --images=coco --output=packed",
    ),
    "pairs": (
        "make a suite of minimal pairs",
        "--instances=instances.json --images=coco --output=suite.jsonl",
    ),
    "diagnose": (
        "measure a model on minimal pairs",
        "--pairs=suite.jsonl --images=coco --model=runs/mine --output=diagnosis",
    ),
    "benchmark": ("measure speed on this machine", "--output=benchmark.json"),
    "selftest": ("check this machine's accelerator", "--output=selftest.json"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. A user's mistake is printed as a message, without a traceback.

    Args:
        argv: The command and its flags. The default is this process's arguments.

    Returns:
        The exit status: 0 for success, 1 for an error, 75 if the same command should be run
        again, or 130 after Ctrl-C.
    """
    words = list(sys.argv[1:] if argv is None else argv)
    if words in (["-h"], ["--help"], ["--version"]):
        print(f"crec_jax {__version__}" if words == ["--version"] else _overview())
        return 0
    _log_to_stderr()
    try:
        # The command may follow flags, as long as those are written with "=".
        place = next(
            (i for i, word in enumerate(words) if not (word.startswith("--") and "=" in word)), None
        )
        has_command = place is not None and not words[place].startswith("-")
        with transient_errors():
            _run(words.pop(place or 0) if has_command else "train", words)
    except TransientError as error:
        print(f"error: {error}", file=sys.stderr)
        _leave_cluster(EXIT_PREEMPTED)
        return EXIT_PREEMPTED
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except Preempted as stop:
        print(stop, file=sys.stderr)
        return EXIT_PREEMPTED
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return EXIT_INTERRUPTED
    return 0


def _run(name: str, words: list[str]) -> None:
    if name not in COMMANDS:
        raise InputError(f"Unknown command {name!r}; choose from {', '.join(COMMANDS)}.")
    memory.keep_freed_memory()  # The command's imports start threads.
    from crec_jax.commands.overwrite import protect_outputs

    command = importlib.import_module(f"crec_jax.commands.{name}")
    parser = argparse.ArgumentParser(
        f"{PROGRAM} {name}",
        description=command.__doc__,
        epilog=f"example: {PROGRAM} {name} {COMMANDS[name][1]}",
        allow_abbrev=False,
    )
    command.add_arguments(parser)
    words = _respelled(words, re.findall(r"--[\w-]+", parser.format_usage()))
    parser.usage = "%(prog)s [FLAGS]"
    overrides = _take_overrides(words) if parser.get_default("overrides") is not None else []
    args = parser.parse_args(words)
    args.overrides = overrides
    with protect_outputs(name, args):
        command.run(args)


def _respelled(words: list[str], flags: list[str]) -> list[str]:
    """Respells flags and config keys as they are declared, whether typed with - or with _."""
    declared = {flag.replace("_", "-"): flag for flag in flags}

    def respell(name: str) -> str:
        if name.startswith("--config."):
            return "--" + name[2:].replace("-", "_")
        return declared.get(name.replace("_", "-"), name) if name.startswith("--") else name

    parts = (word.partition("=") for word in words)
    return [respell(name) + equals + value for name, equals, value in parts]


def _take_overrides(words: list[str]) -> list[str]:
    """Removes `--config.a.b=VALUE` and `--config.a.b VALUE`, and returns them as "a.b=VALUE"."""
    overrides, rest = [], []
    while words:
        word = words.pop(0)
        if not word.startswith("--config."):
            rest.append(word)
        elif "=" in word or (words and not words[0].startswith("--")):
            overrides.append(
                word.removeprefix("--config.") + ("" if "=" in word else f"={words.pop(0)}")
            )
        else:
            raise InputError(f"{word} needs a value: {word}=VALUE.")
    words[:] = rest
    return overrides


def _overview() -> str:
    lines = [
        f"usage: {PROGRAM} [COMMAND] [FLAGS], or --version",
        "",
        "Counterfactual referring expression comprehension in JAX.",
        "",
    ]
    for name, (purpose, example) in COMMANDS.items():
        lines += [f"  {name:<10} {purpose}", f"  {'':<10}   {PROGRAM} {name} {example}"]
    return "\n".join([*lines, "", f"`{PROGRAM} COMMAND --help` lists a command's flags."])


def _log_to_stderr() -> None:
    """The libraries log a lot at INFO, so only this project's messages pass at that level."""
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    for package in ("crec_jax", "input_pipeline"):
        logging.getLogger(package).setLevel(logging.INFO)
    for handler in logging.root.handlers:
        handler.addFilter(_is_not_reported_later)


def _is_not_reported_later(record: logging.LogRecord) -> bool:
    return not (record.exc_info and record.name.partition(".")[0] in _LOGGERS_OF_RAISED_ERRORS)


def _interrupt(number: int, frame: types.FrameType | None) -> None:
    """Handles Ctrl-C.

    During an import it exits at once, because some libraries swallow a `KeyboardInterrupt` there,
    and the extension modules of others crash.
    """
    callers = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
    if "<frozen importlib._bootstrap>" in callers:
        try:
            os.write(2, b"Interrupted.\n")
        finally:
            os._exit(EXIT_INTERRUPTED)
    raise KeyboardInterrupt


def _report_unraisable(
    event: "sys.UnraisableHookArgs", report: Callable = sys.unraisablehook
) -> None:
    """Handles an exception in a finalizer or a garbage collection callback, which Python drops."""
    if event.exc_type is KeyboardInterrupt:  # Ctrl-C is sent again once the callback has returned.
        threading.Timer(_RESEND_SECONDS, os.kill, (os.getpid(), signal.SIGINT)).start()
    # When one array of a checkpoint fails, Orbax closes its event loop on the other reads.
    elif str(event.exc_value) != "Event loop is closed":
        report(event)


def _leave_cluster(status: int) -> None:
    """Exits at once if this host is one of several, and otherwise returns.

    A host that fails alone must skip JAX's shutdown barrier. The other hosts are waiting for it in
    a collective operation, and would never reach the barrier.
    """
    jax = sys.modules.get("jax")
    if jax and jax.distributed.is_initialized():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _exit(status: int) -> None:
    if status not in (0, EXIT_PREEMPTED):
        _leave_cluster(status)
    gc.freeze()  # This skips the last garbage collection, which would visit all of JAX's objects.
    sys.exit(status)


if __name__ == "__main__":
    gc.set_threshold(_GC_THRESHOLD)
    sys.unraisablehook = _report_unraisable
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # A background job has none.
        signal.signal(signal.SIGINT, _interrupt)
    try:
        _exit(main())
    except Exception:
        traceback.print_exc()
        _exit(1)
