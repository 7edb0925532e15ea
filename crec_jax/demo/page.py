"""The page: a photo, some phrases and a threshold in; boxes and verdicts out."""

import functools
import html
import pathlib
import uuid
from collections.abc import Sequence

import gradio as gr
import numpy as np
from PIL import ExifTags, Image

from crec_jax import drawing
from crec_jax.demo import EXAMPLE
from crec_jax.predict import Predictor, Result
from input_pipeline import images
from input_pipeline.errors import InputError

MAX_QUERIES = 50

_EXAMPLE_QUERIES = "smiling woman\nblack helmet\nyellow helmet\ndog on the left"
_DAY = 24 * 3600

# A font that Gradio serves itself, so that the page asks no other host for one. Its file for the
# default bold weight, 600, lacks most Latin letters.
_FONT = gr.themes.LocalFont("IBM Plex Sans", weights=(400, 700))
THEME = gr.themes.Default(font=[_FONT, "system-ui", "sans-serif"])
CSS = """
.gradio-container main { max-width: 1100px; }
#verdicts table { width: 100%; border-collapse: collapse; border: none; }
#verdicts tr, #verdicts td, #verdicts th { border: none; }
#verdicts tr { border-bottom: 1px solid var(--border-color-primary); }
#verdicts td, #verdicts th { padding: 6px; text-align: left; vertical-align: top; }
#verdicts .phrase { width: 100%; overflow-wrap: anywhere; }
#verdicts .figure { text-align: right; white-space: nowrap; }
#verdicts .tag { display: block; width: 1.7em; text-align: center; color: #1C2128; }
#verdicts .rejected { background: #C62828; color: white; }
#verdicts del { color: #E04444; font-weight: 600; }
#verdicts small { display: block; opacity: 0.75; }
"""


def build(predictor: Predictor) -> gr.Blocks:
    """The page, which starts with the example photo."""

    def answer(path: str, text: str, threshold: float) -> tuple[Image.Image, str]:
        queries = [line.strip() for line in text.splitlines() if line.strip()]
        try:
            check_count(queries)
            photo = _load(path)
            results = predictor.predict(photo, queries, threshold)
        except InputError as error:
            raise _shown(error) from None
        return _unique(drawing.draw_matches(photo, results)), _verdicts(results)

    def take(path: str) -> tuple[str, None]:
        """Empties the drop zone for the next photo."""
        try:
            _load(path)
        except InputError as error:
            raise _shown(error) from None
        return path, None

    with gr.Blocks(title="crec_jax", analytics_enabled=False, delete_cache=(3600, _DAY)) as page:
        gr.Markdown(
            "# Box a phrase, or name its wrong word\n"
            "The model boxes what each phrase describes. If nothing fits, it strikes out the word "
            "that fits worst."
        )
        path = gr.State(str(EXAMPLE))
        with gr.Row():
            with gr.Column(scale=2, min_width=280):
                upload = gr.File(label="Photo", height=150, elem_id="photo")
                text = gr.Textbox(_EXAMPLE_QUERIES, label="Phrases, one on each line", lines=4)
                ask = gr.Button("Ask", variant="primary")
                threshold = gr.Slider(
                    0, 1, 0.5, step=0.01, label="Threshold", info="The chance that counts as found"
                )
            with gr.Column(scale=3, min_width=280):
                picture = gr.Image(
                    format="jpeg",
                    show_label=False,
                    interactive=False,
                    buttons=["download", "fullscreen"],
                    height="min(60vh, 90vw)",
                    elem_id="picture",
                )
                verdicts = gr.HTML(padding=False, elem_id="verdicts")
        taken = upload.upload(take, upload, [path, upload], api_visibility="private")
        taken.failure(lambda: None, None, upload, api_visibility="private")
        inputs, outputs = [path, text, threshold], [picture, verdicts]
        taken.success(answer, inputs, outputs, api_visibility="private", show_progress="minimal")
        gr.on(
            [page.load, ask.click, text.submit, threshold.change],
            answer,
            inputs,
            outputs,
            api_visibility="private",
            show_progress="minimal",
            trigger_mode="always_last",
        )
    return page


def check_count(queries: Sequence[str]) -> None:
    """One visitor must not keep the model from the others for long."""
    if len(queries) > MAX_QUERIES:
        raise InputError(f"There are {len(queries)} queries; the limit is {MAX_QUERIES} a photo.")


@functools.lru_cache(4)
def _load(path: str) -> Image.Image:
    """Gradio names an upload's folder after its content, so one path is always one photo."""
    file = pathlib.Path(path)
    if not file.exists():
        raise InputError("The photo was deleted after a day; drop it here again.")
    return images.decode(file.read_bytes(), file.name)


def _unique(picture: Image.Image) -> Image.Image:
    """Gradio names a file by its bytes, and would rewrite an equal one while it is being sent."""
    exif = Image.Exif()
    exif[ExifTags.Base.ImageUniqueID] = uuid.uuid4().hex
    picture.info["exif"] = exif.tobytes()
    return picture


def _shown(error: InputError) -> gr.Error:
    return gr.Error(html.escape(str(error)), print_exception=False)


def _verdicts(results: Sequence[Result]) -> str:
    if not results:
        return ""
    places = np.cumsum([result.found for result in results]) - 1
    rows = "".join(map(_row, results, places))
    return (
        '<table><tr><th></th><th>Phrase</th><th class="figure">Fits</th>'
        f'<th class="figure">Box is right</th></tr>{rows}</table>'
        "<small>The chances that something fits, and that the best box is the right one.</small>"
    )


def _row(result: Result, place: int) -> str:
    words = "".join(
        f"<del>{html.escape(piece)}</del>" if is_wrong else html.escape(piece)
        for piece, is_wrong in drawing.query_pieces(result)
    )
    if result.found:
        tag = f'<span class="tag" style="background: {drawing.color(place)}">{place + 1}</span>'
        notes = [f"{len(result.boxes)} boxes"] * (len(result.boxes) > 1)
    else:
        tag, notes = '<span class="tag rejected">&times;</span>', ["Not found"]
    if result.unchecked:
        notes.append(f"Not checked: {', '.join(result.unchecked)}")
    phrase = f"<bdi>{words}</bdi><small>{html.escape('. '.join(notes))}</small>"
    shares = ["" if x is None else f"{x:.0%}" for x in (result.probability, result.box_probability)]
    figures = "".join(f'<td class="figure">{share}</td>' for share in shares)
    return f'<tr><td>{tag}</td><td class="phrase">{phrase}</td>{figures}</tr>'
