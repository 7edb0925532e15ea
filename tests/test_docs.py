"""What the docs point to exists, and their lists of the code are complete."""

import dataclasses
import json
import pathlib
import pkgutil
import re
import tomllib

import pytest

from crec_jax.main import COMMANDS
from crec_jax.result import Check, Result
from launch import write_reference

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
API = ROOT / "docs/api.md"
SOURCE = r"(?<![\w/.~-])(?:crec_jax|input_pipeline|configs|launch|tests|\.ci)/[\w/.-]*\w"
MADE_BY_A_RUN = (".log", "/product.py")  # The reader of a tutorial writes the second.

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"\s]+)', prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


@every_page
def test_named_source_files_exist(page):
    names = [x for x in re.findall(SOURCE, page.read_text()) if not x.endswith(MADE_BY_A_RUN)]
    assert not [name for name in names if not (ROOT / name).exists()]


def public_names():
    by_module = write_reference.public_names()
    return {f"{module}:{name}" for module, names in by_module.items() for name in names}


def test_the_reference_is_that_of_todays_source():
    page = (ROOT / "docs/reference.md").read_text()
    assert "def restore(workdir: PathLike | None = None) -> Restored:" in page
    assert page == write_reference.page(), (
        "Run python -m launch.write_reference > docs/reference.md"
    )


def test_the_readme_lists_every_page_and_each_command_has_its_needs():
    readme, needs = PAGES[0].read_text(), (ROOT / "docs/needs.md").read_text()
    assert not [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme]
    assert not [name for name in COMMANDS if f"`{name}" not in needs]


def test_the_public_names_import():
    assert "crec_jax.predict:Predictor.load" in public_names()
    for name in public_names():
        assert pkgutil.resolve_name(name) is not None


def test_the_examples_import_only_public_names():
    cells = json.loads((ROOT / "launch/demo.ipynb").read_text())["cells"]
    texts = [page.read_text() for page in PAGES] + ["".join(cell["source"]) for cell in cells]
    lines = re.findall(r"from ((?:crec_jax|input_pipeline)[\w.]*) import (.+)", "\n".join(texts))
    imported = {f"{module}:{name}" for module, names in lines for name in names.split(", ")}
    modules = {":".join(name.partition(":")[0].rsplit(".", 1)) for name in public_names()}
    assert "crec_jax.predict:Predictor" in imported
    assert not imported - public_names() - modules


def layers_on_the_map():
    rows = re.findall(r"(?m)^\| (\d+) \| `([\w/.]+)` \|", API.read_text())
    return {path: int(layer) for layer, path in rows}


def test_the_map_names_exactly_the_packages_that_exist():
    files = [x for top in ("crec_jax", "input_pipeline") for x in (ROOT / top).rglob("__init__.py")]
    packages = {f"{file.parent.relative_to(ROOT)}/" for file in files} - {"crec_jax/"}
    modules = {str(file.relative_to(ROOT)) for file in ROOT.glob("crec_jax/[!_]*.py")}
    assert layers_on_the_map().keys() == packages | modules


def test_the_map_has_the_layers_of_the_import_contract():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    (layers,) = (each["layers"] for each in contracts["contracts"] if each["type"] == "layers")
    expected = {part: n for n, layer in enumerate(layers, 1) for part in layer.split(" | ")}
    for path, layer in layers_on_the_map().items():
        top, part, *_ = re.split(r"[/.]", path)
        assert layer == (expected[part] if top == "crec_jax" else len(layers) + 1), path


@pytest.mark.parametrize("kind", [Result, Check])
def test_the_page_on_predicting_describes_every_field(kind):
    cells = re.findall(r"(?m)^\| (`.+?) \|", (ROOT / "docs/predict.md").read_text())
    described = set(re.findall("`(.+?)`", " ".join(cells)))
    assert not {field.name for field in dataclasses.fields(kind)} - described
