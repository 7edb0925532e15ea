"""A workdir in a simulated bucket, which has no rename, no append and no empty folders."""

import io
import shutil
import socket

import fsspec
import pytest
from etils import epath
from etils.epath import backend, gpath
from orbax.checkpoint._src.path import gcs_utils

from crec_jax.inference.workdir import TrainedModel
from crec_jax.storage.checkpoints import Checkpoints
from crec_jax.training.loop import train_and_evaluate
from tests import processes, tiny


class Bucket(fsspec.AbstractFileSystem):
    """Its objects are files under `root`, so that TensorStore's file driver can share them."""

    protocol, cachable = "gs", False

    def __init__(self, root):
        super().__init__()
        self.root = root

    def local(self, path):
        return self.root / self._strip_protocol(path)

    def info(self, path, **_):
        place, name = self.local(path), self._strip_protocol(path)
        if place.is_file():
            return {"name": name, "type": "file", "size": place.stat().st_size}
        if "/" not in name or any(file.is_file() for file in place.rglob("*")):
            return {"name": name, "type": "directory", "size": 0}
        raise FileNotFoundError(path)

    def ls(self, path, detail=True, **_):
        found = [self.info(path)]
        if found[0]["type"] == "directory":
            names = (f"{found[0]['name']}/{child.name}" for child in self.local(path).iterdir())
            found = [self.info(name) for name in names if self.exists(name)]
        return found if detail else [entry["name"] for entry in found]

    def rm_file(self, path):
        if self.info(path)["type"] == "file":
            self.local(path).unlink()

    def rm(self, path, recursive=False, **_):
        for name in self.find(path) if recursive and self.info(path) else [path]:
            self.rm_file(name)

    def mv(self, *_, **__):
        pytest.fail("A bucket can't rename.")

    def _open(self, path, mode="rb", **_):
        place = self.local(path)
        if mode == "rb":
            return io.BytesIO(place.read_bytes())
        if mode != "wb":
            pytest.fail(f"A bucket can't open a file in mode {mode}.")
        place.parent.mkdir(parents=True, exist_ok=True)
        return place.open(mode)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The folder behind gs://bucket. Each way from epath and Orbax to Google is replaced."""
    store = Bucket(tmp_path)
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)
    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", {"gcs": store}.__getitem__)
    monkeypatch.setattr(gcs_utils, "_get_bucket_info", lambda name: gcs_utils._BucketInfo())
    monkeypatch.setattr(
        gcs_utils,
        "get_kvstore_for_gcs",
        lambda path: {"driver": "file", "path": f"{store.local(str(path))}/"},
    )
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **_: pytest.fail(f"Looked up {args}."))
    return tmp_path / "bucket"


@pytest.mark.usefixtures("reused_programs")
def test_a_run_starts_resumes_and_loads_in_a_bucket(tiny_workdir, bucket, caplog):
    train_and_evaluate(tiny.config(), "gs://bucket/run")
    assert processes.outcome(bucket / "run") == processes.outcome(tiny_workdir)

    # A save that was cut off has its final name already, but no marker.
    (bucket / "run/checkpoints/8/commit_success.txt").unlink()
    assert Checkpoints(epath.Path("gs://bucket/run/checkpoints")).steps() == [4, 6]
    train_and_evaluate(tiny.config(), "gs://bucket/run/")
    assert processes.outcome(bucket / "run") == processes.outcome(tiny_workdir)

    shutil.copytree(tiny_workdir, bucket / "uploaded")
    assert TrainedModel.load("gs://bucket/uploaded").step == TrainedModel.load(tiny_workdir).step
    assert not [record for record in caplog.records if record.levelname != "INFO"]
