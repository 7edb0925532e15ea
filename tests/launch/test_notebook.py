import pathlib
import re

import nbclient
import nbformat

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


def test_the_notebook_runs(tmp_path, monkeypatch):
    notebook = nbformat.read(ROOT / "launch" / "demo.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    for name, value in {"UPLOAD": True, "OVERRIDES": " ".join(tiny.OVERRIDES)}.items():
        field = re.compile(rf"^{name} = .*# @param.*$", re.MULTILINE)
        (cell,) = (cell for cell in notebook.cells if field.search(cell.source))
        cell.source = field.sub(f"{name} = {value!r}", cell.source)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(COLAB))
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
    # The boxes, four attention maps, the samples, and the restored model's boxes.
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 7
