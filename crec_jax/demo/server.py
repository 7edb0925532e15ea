"""Serving the page, and the model behind it over HTTP."""

import atexit
import contextlib
import dataclasses
import functools
import json
import os
import re
import shutil
import tempfile
from typing import Annotated, Any

import fastapi
import gradio as gr
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from crec_jax.demo import EXAMPLE, page
from crec_jax.predict import Predictor
from input_pipeline import images
from input_pipeline.errors import InputError

_MEGABYTE = 2**20


def serve(
    predictor: Predictor, host: str = "127.0.0.1", port: int | None = None, max_upload_mb: int = 50
) -> gr.Blocks:
    """Starts the page in the background, and in a notebook shows it.

    The result has a `local_url`, and `close()` stops it. The default port is the first free one
    from 7860.
    """
    _confine_gradio()
    predictor.predict(EXAMPLE, "left")  # So that no visitor waits for the compile.
    blocks = page.build(predictor)
    # Every choice is spelt out, or a GRADIO_* variable or Colab could open the page to the world.
    blocks.launch(
        server_name=host or "127.0.0.1",
        server_port=port,
        share=False,
        ssr_mode=False,
        mcp_server=False,
        num_workers=0,
        enable_monitoring=False,
        run_history=False,
        allowed_paths=[str(EXAMPLE)],
        max_file_size=max_upload_mb * _MEGABYTE,
        footer_links=[],
        theme=page.THEME,
        css=page.CSS,
        height=900,
        quiet=True,
        prevent_thread_lock=True,
        app_kwargs={
            "routes": _api(predictor).routes,
            "dependencies": [fastapi.Depends(_refuse_addresses)],
            # With room for the rest of a form.
            "middleware": [Middleware(RequestBodyLimitMiddleware, (max_upload_mb + 1) * _MEGABYTE)],
        },
    )
    return blocks


def _api(predictor: Predictor) -> fastapi.APIRouter:
    router = fastapi.APIRouter()

    @router.post("/predict")
    def predict(
        image: fastapi.UploadFile,
        query: Annotated[list[str], fastapi.Form()],
        threshold: Annotated[float, fastapi.Form()] = 0.5,
        top_k: Annotated[int | None, fastapi.Form()] = None,
    ) -> list[dict[str, Any]]:
        try:
            page.check_count(query)
            photo = images.decode(image.file.read(), image.filename or "The image")
            return list(map(dataclasses.asdict, predictor.predict(photo, query, threshold, top_k)))
        except InputError as error:
            raise fastapi.HTTPException(400, str(error)) from None

    return router


async def _refuse_addresses(request: fastapi.Request) -> None:
    """Gradio would download any file that a visitor names by its web address."""
    named = "://" in request.url.path
    is_form = request.headers.get("content-type", "").lower().startswith("multipart/")
    if request.method == "POST" and not is_form:
        with contextlib.suppress(ValueError):
            named |= bool(re.search(r'"path": "\w+://', json.dumps(await request.json())))
    if named:
        raise fastapi.HTTPException(403, "Upload the photo itself; this server fetches nothing.")


@functools.cache
def _confine_gradio() -> None:
    """Gradio serves all that is in its folders, which by default other programs share."""
    folder = os.path.realpath(tempfile.mkdtemp(prefix="crec_jax_demo_"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ.update(
        GRADIO_TEMP_DIR=folder, GRADIO_EXAMPLES_CACHE=folder, GRADIO_ANALYTICS_ENABLED="False"
    )
