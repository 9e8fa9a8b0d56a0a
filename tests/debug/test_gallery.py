"""Every example, recorded while all the others run. `tests/test_gallery.py` replays each when it has run alone."""

import pytest

from engine.protocol import commands, events
from tests.debug.support import Live, Past, tokens_of
from tests.support import MODEL, Engine
from workbench.programs import examples, read_program

pytestmark = [pytest.mark.debugger, pytest.mark.slow]

SMALL = {"max_tokens": "4", "generations": "1", "population": "2", "max_steps": "1", "attempts": "1"}


@pytest.fixture(scope="module")
def crowd(quantized_gguf):
    """An engine, and by example the runs that it led to."""
    with Engine(MODEL, kv_tokens=32768) as engine:
        launches = {}
        for name, path in examples().items():
            program = read_program(path)
            parameters = engine.ask(commands.Describe(program)).signature.parameters
            launches[name] = (
                program,
                *(
                    part
                    for each in parameters
                    if each.name in SMALL
                    for part in (each.flag, SMALL[each.name])
                ),
            )
        numbers = {name: engine.launch(*launch, seed=1) for name, launch in launches.items()}
        for name in ("chat", "messaging"):
            engine.ask(commands.SendMessage(numbers[name], "Hello"))
        for number in numbers.values():  # not `ask`: a short one may have ended already
            engine.client.request(commands.CloseInput(number))
            engine.client.request(commands.CloseInput(number, blobs=True))
        for number in numbers.values():
            engine.finish(number)
        started = [event for event in engine.events if isinstance(event, events.RunStarted)]
        yield (
            engine,
            {
                name: [engine.finish(each.run) for each in started if number in (each.run, each.parent)]
                for name, number in numbers.items()
            },
        )


@pytest.mark.parametrize("name", examples())
def test_it_replays_to_the_same_output(crowd, name):
    engine, runs = crowd
    for result in runs[name]:
        visit, end = Past(engine, result.events[0].run).visit, result.events[-1]
        if end.status == "failed":
            assert visit.halt.text == end.failure.message
        else:
            assert (visit.halt.reason, visit.value) == ("end", end.value)
        assert visit.output == result.output


@pytest.mark.parametrize("name", [name for name in examples() if name != "tool_agent"])  # idle without tools
def test_a_branch_from_its_last_token_has_all_the_same_tokens(crowd, name):
    engine, runs = crowd
    result = next(
        each for each in reversed(runs[name]) if each.of((events.TokenChosen, events.DistributionRead))
    )
    last = result.of((events.TokenChosen, events.DistributionRead))[-1]
    branch = Live.branch(engine, last.run, last.moment)
    tokens = tokens_of(branch.stop())
    assert tokens == tokens_of(result)[: len(tokens)]
    assert len(tokens) >= len(tokens_of(result)) - 1
    assert Past(engine, branch.number).halt.reason == "end"
