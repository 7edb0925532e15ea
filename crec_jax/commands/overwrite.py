"""Keeps a command from writing over anything but its own unchanged output.

`main` runs every command inside `protect_outputs`. That checks the output flags before the work
begins. It then checks and marks each output file at the moment when it is written, since a user may
edit a file while a long command runs. `marks.py` describes the marks.
"""

import argparse
import contextlib
import functools
import os
import pathlib
import re
from collections.abc import Hashable, Iterator, Mapping

from etils import epath

from crec_jax.commands import marks
from input_pipeline.errors import InputError
from input_pipeline.files import check_scheme, guarded_writes, is_remote

# The glob patterns of the files that are written in a folder, or None if the flag names one file.
Contents = tuple[str, ...] | None

# `train` writes these before `config.json` or throughout the run. Once a folder has a
# `config.json` they are the run's state, which `train` checks when it resumes.
_RUN_STATE = ("vocabulary.json", "training_photos.json", "metrics.jsonl")
_EVALUATION = ("results.json", "predictions.jsonl", "report.html")

_PHOTO_COPIES = ("images/*.jpg", "images/*.png")
# The files of each format that `convert --to` writes.
_DATA_SETS = {
    "yolo": ("data.yaml", "labels/*/*.txt", "images/*/*.jpg", "images/*/*.png"),
    "voc": ("Annotations/*.xml", "JPEGImages/*.jpg", "ImageSets/Main/*.txt"),
    "coco": ("annotations.json", *_PHOTO_COPIES),
    "table": ("annotations.csv", *_PHOTO_COPIES),
}

# The flags that name each command's outputs.
OUTPUTS: dict[str, dict[str, Contents]] = {
    "train": {"workdir": (*_RUN_STATE, *_EVALUATION, "samples.png")},
    "sweep": {},  # Each of its runs is guarded as one of `train`.
    "evaluate": {"output": _EVALUATION},
    "compare": {"plot": None},
    "predict": {
        "output": None,
        "coco": None,
        "coco_results": None,
        "label_studio": None,
        "training_table": None,
        "pictures": ("*.boxes.jpg",),
        "yolo": _DATA_SETS["yolo"],
        "voc": _DATA_SETS["voc"],
    },
    "convert": {"output": ()},  # Its files depend on `--to`.
    "generate": {"output": None},
    "pack": {"output": ()},  # It refuses a folder that isn't empty.
    "pairs": {"output": None, "audit": ("sheet.csv", "pictures/[0-9][0-9][0-9][0-9]*.jpg")},
    "diagnose": {"output": ("results.json", "outputs.jsonl", "report.html")},
    "benchmark": {"output": None},
    "selftest": {"output": None},
    "download": {"output": ()},  # It keeps the files that it finds.
}

_WORKDIR_ENTRY = re.compile(
    r"checkpoints|best|(config|vocabulary|training_photos|results)\.json|"
    r"(metrics|predictions)\.jsonl|samples\.png|report\.html|[\w-]+\.safetensors"
)
_CONFIG_HEAD_BYTES = 4096  # A run's `config.json` begins with its format version.
# In these commands an empty output flag is the same as none.
_OUTPUT_MAY_BE_EMPTY = ("evaluate", "predict", "pairs", "benchmark")
_NO_PATHS = ("to", "task_per")  # `--to=yolo --output=yolo` overwrites no input.
# The values of these flags are free text, or may be web addresses.
_MAY_HOLD_ADDRESSES = ("query", "name", "image")


@contextlib.contextmanager
def protect_outputs(command: str, args: argparse.Namespace) -> Iterator[None]:
    """Checks a command's outputs, and then guards and marks them until the block ends.

    Args:
        command: The command's name.
        args: Its parsed flags.

    Raises:
        InputError: An output can't be written, or writing it would lose something.
    """
    # An `--output` that the table lacks is taken for one file.
    outputs: dict[str, Contents] = {"output": None} | OUTPUTS.get(command, {})
    if command == "convert":
        outputs["output"] = _DATA_SETS[args.to]
    _check_values(command, args, outputs)
    _check_outputs(command, args, outputs)
    with guarded_writes(functools.partial(_guard, command, args, outputs)):
        yield


def _check_values(command: str, args: argparse.Namespace, outputs: Mapping[str, Contents]) -> None:
    required = () if command in _OUTPUT_MAY_BE_EMPTY else outputs
    for flag in ("workdir", "model", "predictions", *required):
        # An unset shell variable must not stand for the current folder, or for another model.
        if getattr(args, flag, None) == "":
            raise InputError(f"--{flag} is empty; give it a value, or leave it out.")
    for flag, value in _text_values(args):
        if flag not in _MAY_HOLD_ADDRESSES:
            with _naming(flag):
                check_scheme(value)


def _check_outputs(command: str, args: argparse.Namespace, outputs: Mapping[str, Contents]) -> None:
    uses = {
        _identity(value): f"also an input (--{flag})"
        for flag, value in _text_values(args)
        if flag not in outputs
    }
    for flag, contents in outputs.items():
        if not (value := getattr(args, flag, None)):
            continue
        path = epath.Path(value).expanduser()
        with _naming(flag):
            _check_writable(path, is_folder=contents is not None)
            _check_outside_workdirs(path)
            for file in _files(path, contents):
                if use := uses.get(_identity(file)):
                    raise InputError(f"{file} is {use} and would be lost. Choose another name.")
                uses[_identity(file)] = f"also written by --{flag}"
                if command != "train":
                    _check_outside_workdirs(file)
                if not _is_resumed(command, flag, file):
                    _check_replaceable(command, flag, file)


def _guard(
    command: str,
    args: argparse.Namespace,
    outputs: Mapping[str, Contents],
    file: epath.Path,
    content: bytes,
) -> None:
    """Checks and marks a file that is about to be written, if it is one of the outputs."""
    for flag, contents in outputs.items():
        if contents is None:
            value = getattr(args, flag, "")
            is_output = bool(value) and _identity(value) == _identity(file)
        else:  # The name alone decides, because the command may have chosen a default folder.
            is_output = any(map(pathlib.PurePath(file).match, contents))
        if is_output and not _is_resumed(command, flag, file):
            with _naming(flag):
                replaced = _check_replaceable(command, flag, file)
            marks.write_mark(file, f"{command} --{flag}", content, replaced)
            return


def _is_resumed(command: str, flag: str, file: epath.Path) -> bool:
    """Whether the command checks this file's content itself, and continues it."""
    if command == "train":
        return file.name in _RUN_STATE and (file.parent / "config.json").exists()
    return (command, flag) == ("predict", "output") and file.name.lower().endswith(".jsonl")


def _check_replaceable(command: str, flag: str, file: epath.Path) -> str | None:
    # A run has no marks if Python code or an earlier release trained it, and must still resume.
    if command == "train" and (file.parent / "config.json").exists() and not marks.has_mark(file):
        return marks.content_hash(file)
    return marks.check_replaceable(file, f"{command} --{flag}")


@contextlib.contextmanager
def _naming(flag: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"--{flag}: {error}") from None


def _text_values(args: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """Yields each flag with each of its strings, since any of them may name a file."""
    for flag, given in vars(args).items():
        for value in given if isinstance(given, list) else [given]:
            if isinstance(value, str) and "\0" not in value and flag not in _NO_PATHS:
                if flag == "overrides":
                    key, _, text = value.partition("=")
                    yield from ((f"config.{key}", part) for part in text.split(","))
                else:
                    yield flag, value


def _files(path: epath.Path, contents: Contents) -> Iterator[epath.Path]:
    if contents is None:
        yield path
    for pattern in contents or ():
        yield from path.glob(pattern) if "*" in pattern else [path / pattern]


def _identity(path: str | os.PathLike[str]) -> Hashable:
    """A value that is equal for all names of one file, including links."""
    if is_remote(path):
        return re.sub("/+", "/", os.fspath(path))
    local = os.path.expanduser(path)  # noqa: PTH111 (pathlib raises on a query such as "~3 dogs")
    try:
        found = pathlib.Path(local).stat()
    except OSError:
        return os.path.realpath(local)
    return found.st_dev, found.st_ino


def _check_writable(path: epath.Path, is_folder: bool) -> None:
    if path.exists() and path.is_dir() != is_folder:
        raise InputError(
            f"{path} is a file; expected a folder."
            if is_folder
            else f"{path} is a folder; expected a file name."
        )
    if not is_remote(path):
        start = pathlib.Path(path if is_folder else path.parent).absolute()
        nearest = next(folder for folder in (start, *start.parents) if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(
                f"can't write {path}, since {nearest} is not a writable folder. "
                "Choose another name."
            )


def _check_outside_workdirs(path: epath.Path) -> None:
    """A workdir may hold reports and pictures, but not in the place of its own files."""
    real = path if is_remote(path) else epath.Path(os.path.realpath(path))
    for place in (real, *real.parents):
        if _WORKDIR_ENTRY.fullmatch(place.name) and _is_workdir(place.parent):
            raise InputError(f"{path} belongs to the workdir {place.parent}. Choose another name.")


def _is_workdir(folder: epath.Path) -> bool:
    if not (config := folder / "config.json").exists():
        return False
    with config.open("rb") as file:
        return b'"format_version"' in file.read(_CONFIG_HEAD_BYTES)
