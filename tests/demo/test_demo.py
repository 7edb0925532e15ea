"""The `demo` command, through a real browser and over HTTP."""

import dataclasses
import io
import json
import os
import pathlib
import re
import signal
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest
import requests
from PIL import Image
from playwright.sync_api import expect

from crec_jax.demo import EXAMPLE
from crec_jax.drawing import draw_results
from crec_jax.main import main
from crec_jax.predict import Predictor
from input_pipeline.images import encode

ROOT = pathlib.Path(__file__).parents[2]
WORKDIR = ROOT / "tests" / "fixtures" / "format_1" / "workdir"
PHOTO = WORKDIR.parent / "photos" / "0.png"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The server's working folder, and its folder for temporary files."""
    folder = tmp_path_factory.mktemp("home")
    for name in ("secret.txt", "gradio/secret.txt", ".gradio/cached_examples/secret.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("private")
    (killed := folder / "crec_jax_demo_killed").mkdir()
    for name in (".lock", "upload.png"):
        (killed / name).touch()
    return folder


@pytest.fixture(scope="module")
def server(home):
    flags = [f"--workdir={WORKDIR}", f"--port={free_port()}", "--max_upload_mb=1"]
    env = {"PYTHONPATH": str(ROOT), "TMPDIR": str(home), "GRADIO_ALLOWED_PATHS": str(home)}
    command = [sys.executable, "-m", "crec_jax.main", "demo", *flags]
    with subprocess.Popen(
        command, cwd=home, env=os.environ | env, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            said = ""
            while "The page is at" not in said:
                said += (line := process.stderr.readline())
                assert line, said
            process.url = re.search(r"http://[\d.:]+", line)[0]
            yield process
        finally:
            process.send_signal(signal.SIGHUP)
            process.terminate()  # The second signal must not cut the cleaning short.
        said = process.stderr.read()
        assert "Traceback" not in said, said
    assert not list(home.glob("crec_jax_demo_*"))  # Its uploads are gone, as are a killed server's.


@pytest.fixture(scope="module")
def predictor():
    return Predictor.load(WORKDIR)


@pytest.fixture(scope="module")
def page(server, browser):
    page, foreign = browser.new_page(), []
    page.set_default_timeout(120_000)
    page.route(
        re.compile(f"^(?!{re.escape(server.url)}/)"),
        lambda route: foreign.append(route.request.url) or route.abort(),
    )
    page.goto(server.url)
    expect(page.locator("#results .phrase")).to_have_count(4)  # Of the example.
    yield page
    page.close()
    assert not foreign


def ask(page, *queries):
    page.get_by_label("Phrases").fill("\n".join(queries))
    page.get_by_role("button", name="Ask").click()
    expect(page.locator("#results bdi")).to_have_text([x for x in queries if x])


def drop(page, name, content):
    file = {"name": name, "mimeType": "image/png", "buffer": content}
    page.locator("#photo input[type=file]").set_input_files(file)


def test_a_visitor_drops_a_photo_asks_and_moves_the_threshold(page, predictor):
    queries = ["red circle", "blue square"]
    ask(page, queries[0], "", queries[1])
    drop(page, "mine.png", PHOTO.read_bytes())
    results = predictor.predict(PHOTO, queries, threshold=1)
    figures = [f"{x:.0%}" for each in results for x in (each.probability, each.box_probability)]
    expect(page.locator("#results td.figure")).to_have_text(figures)

    def picture():
        content = requests.get(page.locator("#picture img").get_attribute("src")).content
        return np.asarray(Image.open(io.BytesIO(content)), int)

    threshold = page.get_by_label("number input for Threshold")
    threshold.fill("1")
    expect(page.locator("#results .tag.rejected")).to_have_count(2)
    struck = [each.mismatch for each in results if each.mismatch_is_trained]
    expect(page.locator("#results del")).to_have_text(struck)
    plain = picture()
    assert np.abs(plain - Image.open(PHOTO).convert("RGB").resize(plain.shape[1::-1])).mean() < 3
    threshold.fill("0")
    expect(page.locator("#results .tag")).to_have_text(["1", "2"])
    expect(page.locator("#results del")).to_have_count(0)
    assert (np.abs(picture() - plain).max(-1) > 60).sum() > 500


def test_text_stays_text_and_fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    ask(page, "<img src=x onerror=alert(1)> ${1+1} {{value}} 猫", "circle" * 30)
    expect(page.locator("#results img")).to_have_count(0)
    expect(page.locator("#results")).to_contain_text("Not checked: circlecircle")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    table = page.locator("#results table").bounding_box()
    assert table["x"] + table["width"] <= 360


def test_on_a_phone_the_answer_comes_into_view_under_its_photos_name(page):
    page.set_viewport_size({"width": 390, "height": 600})
    # A smooth scroll would still be moving the page after the test has gone back to its top.
    page.evaluate("""() => {
      const scroll = Element.prototype.scrollIntoView;
      Element.prototype.scrollIntoView = function () { scroll.call(this, {behavior: 'instant'}); };
    }""")
    for act in (lambda: drop(page, "phone.png", PHOTO.read_bytes()), lambda: ask(page, "circle")):
        page.evaluate("scrollTo(0, 0)")
        expect(page.locator("#picture")).not_to_be_in_viewport()
        act()
        expect(page.locator("#name")).to_have_text("phone.png")
        expect(page.locator("#picture")).to_be_in_viewport(ratio=0.9)


def test_a_mistake_is_a_message_and_the_page_goes_on(page):
    page.set_viewport_size({"width": 1100, "height": 800})
    results = page.locator("#results")
    drop(page, "notes.png", b"no photo")
    expect(page.get_by_text("notes.png is not an image")).to_be_visible()
    for text, message, rows in [
        ("circle\n\n---\nsquare", "Line 3 was skipped", 2),
        ("cup\n" * 51, "the limit is 50", 0),
        ("", "Type a phrase", 0),
    ]:
        page.get_by_label("Phrases").fill(text)
        page.get_by_role("button", name="Ask").click()
        expect(results).to_contain_text(message)
        expect(results.locator("bdi")).to_have_count(rows)
    drop(page, "black.png", encode(Image.new("RGB", (64, 64)), "PNG"))
    expect(results).to_contain_text("black.png is blank")
    drop(page, "mine.png", PHOTO.read_bytes())
    ask(page, "circle")
    page.get_by_label("number input for Threshold").fill("0.2")
    expect(results).to_contain_text("found from 20%")
    page.get_by_label("number input for Threshold").fill("")
    expect(results).to_contain_text("found from 50%")


def test_a_reload_keeps_the_phrases_and_the_answer_can_be_saved(page, predictor):
    ask(page, "green diamond")
    page.reload()
    expect(page.locator("#name")).to_have_text(EXAMPLE.name)
    expect(page.locator("#results bdi")).to_have_text(["green diamond"])

    def saved(label):
        with page.expect_download() as download:
            page.get_by_text(label).click()
        return download.value.path().read_bytes()

    results = predictor.predict(EXAMPLE, "green diamond")
    assert json.loads(saved("Save the boxes")) == as_json(results)
    assert saved("Save the picture") == encode(draw_results(EXAMPLE, results), "JPEG", quality=90)


def as_json(results):
    return json.loads(json.dumps(list(map(dataclasses.asdict, results))))


def call(server, content=None, **fields):
    image = {"image": ("mine.png", content or PHOTO.read_bytes())}
    return requests.post(f"{server.url}/predict", {"query": "circle"} | fields, files=image)


def test_the_http_call_answers_as_the_predictor(server, predictor):
    queries = ["red circle", "blue square"]
    expected = predictor.predict(PHOTO, queries, 0.1, 2)
    lines = call(server, query=queries, threshold=0.1, top_k=2).json()
    assert lines == as_json(expected)


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"content": b"no photo"}, 400, "mine.png is not an image"),
        ({"query": "?"}, 400, "Query 1"),
        ({"query": ["cup"] * 51}, 400, "the limit is 50"),
        ({"query": ["cup " * 11] * 50}, 400, "550 words in all"),
        ({"content": b"P6 9000 8000 255 "}, 400, "the limit here is 65,000,000 pixels"),
        ({"threshold": 50}, 400, "threshold is 50"),
        ({"content": bytes(2**21 + 1)}, 413, "Too Large"),
    ],
)
def test_a_faulty_call_gets_its_cause(server, fields, status, message):
    response = call(server, **fields)
    assert response.status_code == status
    assert message in response.text


def test_it_listens_on_loopback_and_gives_out_no_file(server, home):
    connections = psutil.Process(server.pid).net_connections()
    assert {each.laddr.ip for each in connections if each.status == "LISTEN"} == {"127.0.0.1"}
    assert requests.get(f"{server.url}/config").json()["analytics_enabled"] is False
    for path in [*home.rglob("secret.txt"), WORKDIR / "config.json"]:
        assert requests.get(f"{server.url}/gradio_api/file={path}").status_code == 403
    upload = requests.post(f"{server.url}/gradio_api/upload", files={"files": bytes(2**20 + 1)})
    assert upload.status_code == 413


def test_it_fetches_no_address(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/photo.png"
        file = {"path": url, "meta": {"_type": "gradio.FileData"}}
        for response in (
            requests.get(f"{server.url}/gradio_api/file={url}"),
            requests.post(
                f"{server.url}/gradio_api/queue/join", json={"data": [file], "fn_index": 0}
            ),
        ):
            assert "fetches nothing" in response.text
        as_field = requests.post(f"{server.url}/predict", {"image": url, "query": "circle"})
        assert as_field.status_code == 422
        assert "is not an image" in call(server, url.encode()).text
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):  # Nothing has connected.
            listener.accept()


def test_a_port_in_use_is_a_message(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["demo", f"--port={taken.getsockname()[1]}", "--workdir=none"]) == 1
    assert "Change --host or --port" in capsys.readouterr().err


def test_without_gradio_the_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "gradio", None)
    assert main(["demo"]) == 1
    assert ".[demo]" in capsys.readouterr().err
