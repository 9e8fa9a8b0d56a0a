"""The engine debugs the modules that a program imports from its client."""

import pytest

from engine.protocol import commands, events
from engine.protocol.debugging import LineBreakpoint
from engine.protocol.values import Supplies
from tests.engine.debug.support import Live, Past, breakpoints
from tests.support import PATIENCE, program

pytestmark = pytest.mark.debugger

MAIN = """\
import early


async def main():
    await early.wait()
    import late
    return late.twice(4)
"""
MODULES = {
    "early": "import inferlet\nasync def wait():\n    count = 1\n    await inferlet.receive()\n    return count\n",
    "late": "FACTOR = 2\ndef twice(number):\n    return FACTOR * number\n",
}


def launch(engine, debug):
    supplies = Supplies(host=1, modules=list(MODULES))
    run = Live(engine, engine.ask(commands.Launch(program(MAIN), debug=debug, supplies=supplies)))
    supply(run, "early")
    return run


def supply(run, name):
    wanted = run.engine.wait_for(events.ModuleWanted, run.number, lambda each: each.name == name)
    run.engine.ask(commands.AnswerModule(run.number, wanted.call, f"{name}.py", MODULES[name]))


def test_a_debugger_that_attaches_sees_modules_from_before_and_after_and_the_run_still_replays(engine):
    run = launch(engine, None)
    engine.wait_for(events.RunWaiting, run.number)
    run.ask(commands.Pause)
    halt = run.paused().halt
    assert (halt.module, halt.line, run.locals()) == ("early.py", 4, {"count": "1"})
    assert "would change the run" in run.evaluate("__import__('late')").text

    run.ask(commands.SendMessage, "go")
    assert (run.step("over").module, run.halt.line) == ("early.py", 5)
    run.ask(commands.Resume, to_line=3, to_module="late.py")
    supply(run, "late")
    assert (run.paused().halt.module, run.locals()) == ("late.py", {"number": "4"})
    assert Past(engine, run.number, run.halt.moment).locals() == {"number": "4"}

    again = Live.branch(engine, run.number, run.halt.moment)
    again.execute("FACTOR = 10")
    result = again.finish()
    assert (result.value, run.finish().value) == (40, 8)
    assert {each.name: each.source for each in result.of(events.ModuleRead)} == MODULES


def test_a_module_that_the_console_imports_gets_its_breakpoints_only_once_the_run_goes_on(engine):
    points = [LineBreakpoint(line, module="late.py") for line in (1, 3)]
    run = launch(engine, breakpoints(5, *points)).paused()
    importing = engine.client.request(commands.Execute(run.number, run.frame, "import late; late.twice(1)"))
    supply(run, "late")
    assert importing.result(PATIENCE).value.text == "2"
    run.ask(commands.SendMessage, "go")
    assert run.step().text == "Breakpoint at line 3 of late.py."
    run.stop()
