"""The package as pip installs it, used from outside the checkout."""

import json
import os
import pathlib
import shutil
import subprocess
import sys

import pytest

from tests import tiny

ROOT = pathlib.Path(__file__).parent.parent
PACKAGES = {
    "crec_jax": "crec_jax",
    "input_pipeline": "input_pipeline",
    "configs": "crec_jax/configs",
}


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository with a copy of what a build reads."""
    copy = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Copy"]):
        run(*git, *words)
    return copy


def files_of(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in paths if "__pycache__" not in path.parts}


@pytest.mark.parametrize("kind", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_the_installed_package_is_whole_and_trains(kind, source, tmp_path, tiny_workdir):
    pip, offline = (
        [sys.executable, "-m", "pip"],
        ["--no-deps", "--no-index", "--no-build-isolation"],
    )
    package, site = f"git+{source.as_uri()}", tmp_path / "site"
    if kind == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    run(*pip, "install", *offline, "--target", site, package)
    for name, installed in PACKAGES.items():
        assert files_of(ROOT / name) <= files_of(site / installed)
    top_level = {path.parent.name for path in site.glob("*/__init__.py")}
    assert top_level == {"crec_jax", "input_pipeline"}

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run(sys.executable, "-c", "import crec_jax; print(crec_jax)", **outside)
    command = [sys.executable, "-m", "crec_jax.main", "--config=configs/crec.py", *tiny.FLAGS]
    assert "Acc-Cf" in run(*command, **outside)
    ours, expected = (
        json.loads((workdir / "results.json").read_text())
        for workdir in (tmp_path / "runs" / "scenes", tiny_workdir)
    )
    assert ours == expected
    assert (tmp_path / "runs" / "scenes" / "samples.png").exists()
