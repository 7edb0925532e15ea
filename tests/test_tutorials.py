"""Runs the commands of both tutorials as a reader would, but on less data and for fewer steps."""

import json
import os
import pathlib
import re
import shutil
import subprocess
import sys

import pytest

from tests import tiny

ROOT = pathlib.Path(__file__).parents[1]
FILE = r"Save it as `(\S+)`:\n\n```python\n((?s:.*?))```"
COMMAND = r"(?m:^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ |```).*\n)*))"
STEP = f"{FILE}|{COMMAND}"


def words(line):
    """A line without its figures, which depend on the run's length."""
    return " ".join(re.findall("[A-Za-z_]+", line))


def follow(page, folder, more_flags):
    """Saves each file and runs each command. Every line of output on the page must be printed."""
    for name in ("crec_jax", "configs", "input_pipeline", "launch"):
        shutil.copytree(ROOT / name, folder / name)
    path = f"{pathlib.Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "PYTHONPATH": "", "CREC_CACHE": str(folder / "cache")}
    for name, code, command, shown in re.findall(STEP, (ROOT / "docs" / page).read_text()):
        if name:
            (folder / name).write_text(code)
            continue
        command += "".join(f" {flags}" for key, flags in more_flags.items() if key in command)
        run = subprocess.run(
            ["bash", "-c", command],
            cwd=folder,
            env=env,
            capture_output=True,
            text=True,
            check=False,
        )
        assert run.returncode == 0, run.stderr
        printed = set(map(words, (run.stdout + run.stderr).splitlines()))
        assert not set(map(words, shown.splitlines())) - printed, run.stdout


def test_the_tutorial_on_a_variant(tmp_path):
    smaller = " ".join(f"'{flag}'" for flag in tiny.FLAGS if flag.startswith("--config."))
    follow("tutorial_variant.md", tmp_path, {"--config=short.py": smaller})
    runs = [
        json.loads(x.read_text())["config"] for x in tmp_path.glob("runs/fusions/*/config.json")
    ]
    settings = sorted((x["model"]["fusion"], x["seed"]) for x in runs)
    assert settings == [("parallel", 0), ("parallel", 1), ("product", 0), ("product", 1)]


@pytest.mark.slow
def test_the_tutorial_on_photos(tmp_path):
    shorter = "--config.train.num_steps=4 --config.train.batch_size=8"
    follow(
        "tutorial_photos.md",
        tmp_path,
        {"sample_photos": "--labelled=12 --new=3", "init_from": shorter},
    )
    labels = list(tmp_path.glob("runs/parts/dataset/labels/*/*.txt"))
    assert len([x for x in labels if not x.name.startswith(".") and x.read_text()]) == 3
