"""Runs that wait for their launcher are not stuck."""

import time

import pytest

from engine.protocol import events
from engine.protocol.commands import AnswerModule, AnswerTool, Launch, Stop
from engine.protocol.values import Supplies, Tool
from tests.support import Engine, in_main, program
from workbench.state.session.session import Session

SUPPLIES = Supplies(1, modules=["helper"], tools=[Tool("look_up", "", {})])
LISTENING = "listening = asyncio.ensure_future(anext(inferlet.subscribe('a')))\nawait asyncio.sleep(0.01)\n"


@pytest.fixture(scope="module")
def bare():
    with Engine() as engine:
        yield engine


@pytest.mark.parametrize(
    ("code", "question", "answer", "awaited"),
    [
        ("await inferlet.call('look_up')", events.ToolCalled, AnswerTool, "the tool 'look_up'"),
        ("import helper", events.ModuleWanted, AnswerModule, "a module"),
    ],
)
def test_a_run_is_stuck_only_once_its_launcher_has_answered(bare, code, question, answer, awaited):
    def stuck_after(seconds):
        (session := Session()).apply(bare.events[:])
        session.traffic.review(time.time() + seconds)
        return list(session.live[asker].activity.waits), bool(session.traffic.findings.found)

    other = bare.launch(in_main("await anext(inferlet.subscribe('b'))"))
    bare.wait_for(events.SubscriptionChanged, other, lambda event: event.action == "awaited")
    source = in_main(f"{LISTENING}{code}\nprint('on')\nawait listening")
    asker = bare.ask(Launch(program(source), [], supplies=SUPPLIES))
    call = bare.wait_for(question, asker).call
    assert stuck_after(60) == (["the topic 'a'", awaited], False)
    given = ("1", None) if answer is AnswerTool else ("helper.py", "")
    bare.ask(answer(asker, call, *given))
    bare.wait_for(events.Output, asker)
    assert stuck_after(60) == (["the topic 'a'"], True)
    for run in (asker, other):
        bare.ask(Stop(run))
        bare.finish(run)
