"""`pie-workbench doctor`: checks the installation, and gives the fix for each problem."""

import asyncio
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from engine.protocol.commands import Diagnose, InspectModel, Launch, ListModels, LoadModel, WriteMiniature
from engine.protocol.errors import EngineDied, EngineError, with_advice
from engine.protocol.events import Event, TokenChosen
from engine.protocol.values import CONVERTED, Check, ModelOptions, Program
from engine.protocol.versions import versions
from workbench import display
from workbench.cli.printer import Printer
from workbench.cli.run import FAILED, exit_on_signal
from workbench.client.connection import Connection
from workbench.client.threads import result_of
from workbench.state.spelling import counted

_PROMPT = "The capital of France is"
_PROGRAM = f"""
import inferlet

async def main():
    ctx = inferlet.Context()
    ctx.fill({_PROMPT!r})
    return await ctx.generate(8, 0)
"""
_TOPIC_WIDTH = 20
_UNQUANTIZED = (None, "F32", "F16", "BF16")


def doctor(loads: list[LoadModel], options: ModelOptions) -> int:
    signal.signal(signal.SIGTERM, exit_on_signal)
    printer = Printer()
    connection = Connection(None, printer.show_loading, any_versions=True)
    problems = 0
    try:
        for check in _checks(connection, loads, options):
            text = check.text.replace("\n", "\n" + " " * (8 + _TOPIC_WIDTH))
            print(f"{'PROBLEM' if check.fix else 'ok':8}{check.topic:{_TOPIC_WIDTH}}{text}", flush=True)
            if check.fix:
                problems += 1
                print(f"{'':8}{'  Fix':{_TOPIC_WIDTH}}{check.fix}", flush=True)
    finally:
        connection.close()
        printer.close()
    print(f"\n{counted(problems, 'problem') if problems else 'No problems'} found.")
    return FAILED if problems else 0


def _checks(connection: Connection, loads: list[LoadModel], options: ModelOptions) -> Iterator[Check]:
    installation = connection.client.request(Diagnose())
    screen = list(_display())
    try:
        yield from result_of(installation)
    except EngineError as error:
        yield from (*versions(), *screen)
        yield Check("Engine", str(error), "Install Pie Workbench again; in a checkout, delete .venv first.")
        return
    yield from screen
    if any(check.text.startswith("llama.cpp does not load") for check in installation.result()):
        return  # A test run would only blame the model.
    try:
        yield from _trial(connection, loads, options)
    except EngineDied as error:
        fix = (
            "Try `--gpu-layers 0` or another `--model`. If those fail too, run `start.py rebuild cpu` "
            "in a checkout, or install Pie Workbench again."
        )
        yield Check("Test run", str(error), fix)


def _display() -> Iterator[Check]:
    if display.no_display():  # Without a display, Qt's libraries do not matter.
        yield Check("Display", "none: the commands work here, and the window needs a desktop")
        return
    if missing := display.missing_libraries(Path(sys.prefix) / display.SUPPLIED_FOLDER, on_screen=True):
        files = ", ".join(library.file for library in missing)
        yield Check("Display libraries", f"Qt needs {files}", f"Run `{display.install_command(missing)}`.")
        return
    yield Check("Display libraries", "all found" if sys.platform == "linux" else "Qt brings its own")
    if problem := display.prepare():
        yield Check("Display", "the window cannot open", problem)
    else:
        yield Check("Display", "the window can open")


def _smallest_quantized(connection: Connection, options: ModelOptions) -> str | None:
    """Finds a quantized model that needs no conversion. Such weights use other kernels than F32 ones."""
    ready = [each for each in connection.ask(ListModels()) if not (each.problem or each.unconverted)]
    for model in sorted(ready, key=lambda model: (model.place != CONVERTED, model.size)):
        with suppress(EngineError):
            if connection.ask(InspectModel(model.source, options)).quantization not in _UNQUANTIZED:
                return model.source
    return None


def _trial(connection: Connection, loads: list[LoadModel], options: ModelOptions) -> Iterator[Check]:
    """Loads a model and generates a few tokens. It downloads only a model that the user has named."""
    if not loads and (source := _smallest_quantized(connection, options)):
        loads = [LoadModel(source, options)]
    try:
        for load in loads or [LoadModel(connection.ask(WriteMiniature()), options)]:
            model = connection.ask(load)
            name = model.source if loads else "built in, with random weights"
            yield Check("Model", f"{name}: {model.description}, on {model.device}")
    except EngineDied:
        raise
    except EngineError as error:
        yield Check("Model", with_advice(error), "Give another with `--model M`; `models list` shows yours.")
        return
    yield _generate(connection, show_text=bool(loads))


def _generate(connection: Connection, show_text: bool) -> Check:
    fix = "Mend the problems above. If there are none, delete the cache folder: the sandbox is then built again."
    seen: list[Event] = []
    try:
        launch = connection.launch(
            Launch(Program("doctor.py", _PROGRAM.encode()), [], 0), None, [seen.append]
        )
        event = result_of(asyncio.run(launch).ended)
    except EngineDied:
        raise
    except EngineError as error:
        return Check("Test run", str(error), fix)
    if event.failure:
        return Check("Test run", event.failure.message, fix)
    text = f": {_PROMPT + (event.value or '')!r}" if show_text else ""
    return Check("Test run", counted(sum(type(each) is TokenChosen for each in seen), "token") + text)
