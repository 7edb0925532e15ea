"""Stand-ins for the programs that the launchers call."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

LAUNCH = pathlib.Path(__file__).parents[2] / "launch"


@pytest.fixture
def awkward():
    """Flags that a shell would act on, if it ever read them as code."""
    return [
        '--images=my photos/it\'s "here"',
        "--annotations=$(touch hit) `touch hit`; touch hit",
        "--annotations=refs(unc).p",
        "*",
        "~",
        "",
        "two\nlines \\ é $HOME",
    ]


class Stage:
    """A folder whose fake programs come first on PATH, and note how they were called."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = {"PATH": f"{folder}/bin:{os.environ['PATH']}", "STAGE": str(folder)}
        self.environment["HOME"] = str(folder)
        (folder / "calls").touch()

    def fake(self, path, body=""):
        file = self.folder / "bin" / path
        file.parent.mkdir(parents=True, exist_ok=True)
        # Each word ends in \0, and each call in \1 and \0. Workers write at the same time.
        note = """{ flock 1; printf '%s\\0' "${0##*/}" "$@" $'\\1'; } >>"$STAGE/calls"\n"""
        file.write_text(f"#!/usr/bin/env bash\n{note}{body}\n")
        file.chmod(0o755)

    def calls(self, program):
        calls = [c.split("\0") for c in (self.folder / "calls").read_text().split("\0\1\0")]
        return [call[1:] for call in calls if call[0] == program]

    def run(self, script, *words, **environment):
        return subprocess.run(
            [LAUNCH / script, *words],
            cwd=self.folder,
            env=self.environment | environment,
            capture_output=True,
            text=True,
            timeout=600,
        )

    def words(self, line):
        """How bash reads a printed command."""
        show = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
        command = ["bash", "-c", f'"$@" {line}', "-", *show]
        return json.loads(subprocess.check_output(command, cwd=self.folder))


@pytest.fixture
def stage(tmp_path):
    yield Stage(tmp_path)
    assert not list(tmp_path.rglob("hit"))
