"""The manual's contents, its search, and the places that F1 leads to."""

import re
from pathlib import Path

import pytest

from workbench.manual import topics
from workbench.manual.pages import contents, sections
from workbench.manual.rendering import render
from workbench.manual.search import search
from workbench.ui.panels import PANELS

ROOT = Path(__file__).parents[3]


def line_at(place):
    return (ROOT / place.page).read_text("utf-8").splitlines()[int(place.anchor.removeprefix("line-"))]


def test_the_contents_list_every_page():
    pages = {f"docs/{each.name}" for each in (ROOT / "docs").glob("*.md")}
    assert set(contents()) == {"README.md", "CHANGELOG.md", *pages}


def test_every_link_of_a_rendered_page_has_its_anchor():
    html = {page: render(page, lambda code: "").html for page in contents()}
    links = {link for text in html.values() for link in re.findall(r'href="manual:/([^"#]+)#([^"]+)"', text)}
    assert len(links) > 50
    assert [(page, name) for page, name in links if f'<a name="{name}">' not in html[page]] == []


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel.title)
def test_each_panel_has_a_section_that_names_it(panel):
    place = topics.PANEL_PLACES[panel.title]
    found = [each for each in sections(place.page) if place.anchor in ("", each.place.anchor)]
    assert any(panel.title in f"{each.title} {each.text}" for each in found)


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("Context.fork", r"\| `fork\(\)`"),
        ("Context.generate.temperature", r"\| `temperature"),
        ("Logits.sample", r"\| `await sample\("),
        ("Queue.forward.mask", r"\| `mask"),
        ("send", r"\| `send\("),
        ("Context.fork.no_such_keyword", r"\| `fork\(\)`"),
    ],
)
def test_a_name_of_the_sdk_leads_to_its_row(name, line):
    assert re.match(line, line_at(topics.place_of_name(name)))


def test_search_finds_other_forms_of_a_word_and_an_unfinished_one():
    assert search("healed")[0].section.title == "Healing"
    assert search("write the loop yours")[0].section.place.page == "docs/tutorial.md"


@pytest.mark.parametrize(
    "query", ["", '"', "xyzzy NOT (", "xyzzy:* -", "\0", "xyzzy " * 10_000], ids=range(6)
)
def test_a_query_is_only_words(query):
    assert search(query) == []
