import ast
import re
from pathlib import Path

import pytest

from engine.protocol import events
from engine.protocol.commands import SendMessage
from engine.protocol.values import STARTER_MODEL
from workbench import Engine
from workbench.client.programs import examples

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = [
    code for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
]


@pytest.mark.parametrize("source", PROGRAMS, ids=range(len(PROGRAMS)))
def test_the_manuals_programs_run_and_say_something(engine, source):
    run = engine.launch(source)
    if "receive()" in source:
        engine.ask(SendMessage(run, "Hello"))
    result = engine.finish(run)
    assert result.text or result.of(events.MessageSent)[0].text


@pytest.mark.slow
def test_the_tutorials_first_program_names_the_city_with_the_starter_model():
    (source,) = (code for code in PROGRAMS if "capital of Canada" in code)
    with Engine(STARTER_MODEL) as engine:
        assert "Ottawa" in engine.run(source).value


def test_the_manuals_tool_example_answers_from_the_result(engine):
    (source,) = (code for code in PROGRAMS if "Is it raining in Oslo?" in code)
    assert "sunny in Oslo" in engine.finish(engine.launch(source)).text


@pytest.mark.parametrize("page", PAGES, ids=[page.name for page in PAGES])
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], name


def test_the_developers_pages_name_every_folder_and_only_paths_that_exist():
    text = "".join((ROOT / "docs" / name).read_text("utf-8") for name in ("architecture.md", "extending.md"))
    named = set(re.findall(r"`([\w/]+(?:/|\.py))`", text))
    places = [ROOT, ROOT / "engine", ROOT / "workbench", ROOT / "engine" / "backend"]
    assert [name for name in named if not any((place / name).exists() for place in places)] == []
    folders = {file.parent for top in ("engine", "workbench") for file in ROOT.glob(f"{top}/*/__init__.py")}
    assert [each for each in folders if not any(name.startswith(f"{each.name}/") for name in named)] == []


def test_every_event_is_in_the_manual():
    manual = (ROOT / "docs" / "events.md").read_text("utf-8")
    names = [kind.__struct_config__.tag for kind in events.Event.__subclasses__()]
    assert names
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_every_public_name_of_the_sdk_and_every_example_is_in_the_manual():
    sdk = ROOT / "inferlets" / "sdk" / "inferlet"
    names = ast.literal_eval(ast.parse((sdk / "__init__.py").read_text("utf-8")).body[-1].value)
    classes = [
        node
        for file in sdk.glob("*.py")
        for node in ast.parse(file.read_text("utf-8")).body
        if getattr(node, "name", "") in names
    ]
    members = [
        member
        for node in classes
        if isinstance(node, ast.ClassDef)
        for member in node.body
        if isinstance(member, ast.FunctionDef)
    ]
    names += [
        name
        for member in members
        for name in (member.name, *(each.arg for each in member.args.kwonlyargs))
        if name[0] != "_"
    ]
    code = " ".join(
        re.findall(
            r"`([^`\n]+)`",
            "".join(
                (ROOT / "docs" / page).read_text("utf-8") for page in ("sdk.md", "tutorial.md", "arrays.md")
            ),
        )
    )
    assert len(names) > 80
    assert [name for name in (*names, *examples()) if not re.search(rf"\b{name}\b", code)] == []
