import importlib.metadata
import pathlib
import re
import shlex
import shutil
import types

import nbclient
import nbformat
import PIL
import pytest
from IPython.core.inputtransformer2 import TransformerManager
from packaging.requirements import Requirement

from tests import tiny

ROOT = pathlib.Path(__file__).parents[2]
# Colab's upload dialog, which saves the chosen file and gives its name and content.
COLAB = """
import sys, types, skimage.data, PIL.Image
def upload():
    PIL.Image.fromarray(skimage.data.astronaut()[:500]).save("mine.png")
    del sys.modules["google.colab"]  # Or JAX would look for the rest of Colab.
    return {"mine.png": b""}
sys.modules["google.colab"] = types.SimpleNamespace(files=types.SimpleNamespace(upload=upload))
"""


def filled_in(**fields):
    notebook = nbformat.read(ROOT / "launch" / "demo.ipynb", as_version=4)
    for name, value in fields.items():
        field = re.compile(rf"^{name} = .*# @param.*$", re.MULTILINE)
        (cell,) = (cell for cell in notebook.cells if field.search(cell.source))
        cell.source = field.sub(f"{name} = {value!r}", cell.source)
    return notebook


@pytest.mark.parametrize(
    ("present", "has_gpu", "plugins"),
    [
        (["jax_cuda12_plugin"], True, {"jax-cuda12-plugin[with-cuda]"}),
        (["jax-cuda13-plugin"], True, {"jax-cuda13-plugin[with-cuda]"}),
        (["jax-cuda12-plugin"], False, {"jax-cuda12-plugin"}),
        ([], True, {"jax-cuda12-plugin[with-cuda]"}),
        (["libtpu"], False, {"libtpu"}),
        ([], False, set()),
        (["google-colab"], False, set()),
    ],
)
def test_the_install_upgrades_the_plugins_with_jax(monkeypatch, present, has_gpu, plugins):
    """Through `%pip`, after which alone Colab offers a restart."""
    source = filled_in(SOURCE="https://example.org/my crec.git").cells[1].source
    found = [types.SimpleNamespace(name=name) for name in ["jax", *present]]
    monkeypatch.setattr(importlib.metadata, "distributions", lambda: found)
    monkeypatch.setattr(shutil, "which", lambda name: has_gpu)
    calls, names = [], {}
    shell = types.SimpleNamespace(run_line_magic=lambda *call: calls.append(call))
    names["get_ipython"] = lambda: shell
    exec(TransformerManager().transform_cell(source), names)

    ((magic, line),) = calls
    _, _, package, *others = shlex.split(line.format(**names))
    assert (magic, package) == ("pip", "crec_jax[demo] @ git+https://example.org/my crec.git")
    assert (f"pillow=={PIL.__version__}" in others) == ("google-colab" in present)
    # What pip would bring along, by JAX's own metadata.
    extras = {extra for text in others for extra in Requirement(text).extras}
    pinned = {
        re.match(r"[^<>=;]+", text)[0]
        for text in importlib.metadata.requires("jax")
        if (marker := Requirement(text).marker)
        and any(marker.evaluate({"extra": extra}) for extra in extras)
    }
    assert pinned - {"jaxlib", "requests"} == plugins


@pytest.mark.parametrize(
    ("folder", "installed", "installs"),
    [("launch", [], True), (".", [], True), ("launch", ["crec_jax"], False)],
)
def test_the_first_cell_installs_the_checkout_that_it_lies_in(
    monkeypatch, folder, installed, installs
):
    found = [types.SimpleNamespace(name=name) for name in installed]
    monkeypatch.setattr(importlib.metadata, "distributions", lambda: found)
    monkeypatch.chdir(ROOT / folder)
    calls = []
    shell = types.SimpleNamespace(run_line_magic=lambda *call: calls.append(call))
    names = {"get_ipython": lambda: shell}
    exec(TransformerManager().transform_cell(filled_in().cells[1].source), names)
    wanted = [f"crec_jax[demo] @ {ROOT.resolve().as_uri()}"] * installs
    assert [shlex.split(line.format(**names))[2] for _, line in calls] == wanted


def test_the_notebook_runs(tmp_path, monkeypatch):
    notebook = filled_in(UPLOAD=True, OVERRIDES=" ".join(tiny.OVERRIDES))
    assert not any(cell.get("outputs") for cell in notebook.cells)
    upload = next(i for i, cell in enumerate(notebook.cells) if "files.upload" in cell.source)
    notebook.cells.insert(upload, nbformat.v4.new_code_cell(COLAB))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    client = nbclient.NotebookClient(
        notebook, timeout=900, resources={"metadata": {"path": tmp_path}}
    )
    client.create_kernel_manager().ip = "127.0.0.1"
    client.execute(cleanup_kc=True)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "512 x 500 pixels" in printed
    assert "query='black helmet', found=True" in printed
    assert "mismatch='yellow'" in printed
    assert "val: 20 rows on 5 photos" in printed
    assert printed.index("counterfactual_head") < printed.index("512 x 500 pixels")
    pages = [output.get("data", {}).get("text/html", "") for output in outputs]
    assert sum('<iframe src="http://127.0.0.1:' in page for page in pages) == 1
    # The boxes, four attention maps, the samples, and the restored model's boxes.
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 7
