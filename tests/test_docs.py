"""What the docs point to exists."""

import pathlib
import pkgutil
import re

import pytest

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE = r"(?<![\w/.~-])(?:crec_jax|input_pipeline|configs|launch|tests|\.ci)/[\w/.-]*\w"
MADE_BY_A_RUN = (".log",)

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


def test_the_public_names_import():
    rows = re.findall(r"(?m)^\| `([\w.]+)` \| (.+) \|$", (ROOT / "docs/api.md").read_text())
    names = [f"{module}:{name}" for module, cell in rows for name in re.findall("`(.+?)`", cell)]
    assert "crec_jax.predict:Predictor.load" in names
    for name in names:
        assert pkgutil.resolve_name(name) is not None
