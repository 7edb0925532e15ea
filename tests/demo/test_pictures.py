import gradio as gr
import numpy as np
from PIL import Image

from crec_jax.demo import page


def test_equal_drawings_get_files_of_their_own(tmp_path, monkeypatch):
    """Otherwise the second would empty the first's file while a browser is reading it."""
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    shown = gr.Image(format="jpeg")
    first, second = (
        shown.postprocess(page._unique(Image.new("RGB", (9, 9), "red"))).path for _ in range(2)
    )
    assert first != second
    np.testing.assert_array_equal(Image.open(first), Image.open(second))
