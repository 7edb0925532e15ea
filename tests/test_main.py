import pathlib
import subprocess
import sys

import pytest
import yaml

from crec_jax.commands import train
from crec_jax.main import COMMANDS, main


def test_help_lists_the_commands_without_loading_jax():
    command = [sys.executable, "-X", "importtime", "-m", "crec_jax.main", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    for name in COMMANDS:
        assert f"crec_jax.main {name} " in result.stdout
    assert "jaxlib" not in result.stderr


def test_the_version_is_the_one_to_cite(capsys):
    citation = yaml.safe_load((pathlib.Path(__file__).parents[1] / "CITATION.cff").read_text())
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"crec_jax {citation['version']}\n"


@pytest.mark.parametrize(
    "words",
    [
        ["--workdir=a b", "--config.seed=1", "--config.init_from=x=y"],
        ["train", "--workdir", "a b", "--config.seed", "1", "--config.init_from", "x=y"],
        ["--config.seed=1", "train", "--config.init_from=x=y", "--workdir", "a b"],
    ],
)
def test_every_spelling_of_the_flags_is_the_same(words, monkeypatch):
    seen = []
    monkeypatch.setattr(train, "run", seen.append)
    assert main(words) == 0
    assert (seen[0].workdir, seen[0].overrides) == ("a b", ["seed=1", "init_from=x=y"])


@pytest.mark.parametrize(
    ("words", "message"),
    [(["trian"], "Unknown command 'trian'"), (["--config.seed"], "needs a value")],
)
def test_mistakes(words, message, capsys):
    assert main(words) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(KeyboardInterrupt(), 130, "Interrupted."), (PermissionError("no"), 1, "error: no")],
)
def test_exit_statuses(error, status, message, monkeypatch, capsys):
    def fail(args):
        raise error

    monkeypatch.setattr(train, "run", fail)
    assert main([]) == status
    assert capsys.readouterr().err == f"{message}\n"
