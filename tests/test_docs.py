import re
from pathlib import Path

import pytest

from engine.protocol import events
from engine.protocol.commands import SendMessage

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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


def test_every_event_is_in_the_manual():
    manual = (ROOT / "docs" / "events.md").read_text("utf-8")
    names = [kind.__struct_config__.tag for kind in events.Event.__subclasses__()]
    assert names
    assert [name for name in names if f"`{name}`" not in manual] == []
