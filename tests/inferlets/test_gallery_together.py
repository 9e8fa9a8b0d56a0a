"""Every example with small arguments, while all the others run. `test_gallery.py` checks what each one shows."""

import pytest

from engine.protocol import commands, events
from tests.engine.debug.support import Live, Past, tokens_of
from tests.inferlets.autoencoders import required
from tests.support import MODEL, Hosting
from workbench.client.environment import RunEnvironment
from workbench.client.programs import examples, read_program
from workbench.client.tools import Toolbox

SMALL = {"max_tokens": "8", "generations": "1", "population": "2", "max_steps": "1", "attempts": "1"}
SMALL |= {"thoughts": "4", "steps": "4"}
REQUEST = '{"messages": [{"role": "user", "content": "Hello"}], "settings": {"max_tokens": 8}}'


@pytest.fixture(scope="module")
def crowd(quantized_gguf, tmp_path_factory):
    """An engine, and by example the runs that it led to."""
    host = RunEnvironment(tools=Toolbox.from_file(examples()["tool_agent"].with_name("tools") / "example.py"))
    with Hosting(MODEL, kv_tokens=32768) as engine:
        launches, files = {}, {}
        for name, path in examples().items():
            program = read_program(path)
            parameters = engine.ask(commands.Describe(program)).signature.parameters
            small = [f"{each.flag}={SMALL[each.name]}" for each in parameters if each.name in SMALL]
            arguments, files[name] = required(engine, name, tmp_path_factory.mktemp(name))
            launches[name] = program, *small, *arguments
        numbers = {name: engine.start(host, *launch, files=files[name]) for name, launch in launches.items()}
        for name in ("chat", "messaging"):
            engine.ask(commands.SendMessage(numbers[name], "Hello"))
        for name in ("assistant", "best_opening"):
            engine.ask(commands.SendMessage(numbers[name], REQUEST))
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
def test_it_uses_the_model_and_finishes_with_something_to_show(crowd, name):
    own, *children = runs = crowd[1][name]
    assert [result.failure for result in runs] == [None] * len(runs)
    assert any(result.of(events.PassSubmitted) for result in (own, *children))
    assert own.text or own.output or own.of(events.MessageSent)


@pytest.mark.slow
@pytest.mark.parametrize("name", examples())
def test_it_replays_to_the_same_output(crowd, name):
    engine, runs = crowd
    for result in runs[name]:
        visit, end = Past(engine, result.events[0].run).visit, result.events[-1]
        assert (visit.halt.reason, visit.value) == ("end", end.value)
        assert visit.output == result.output


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(examples()) - {"linear_probe"}))  # That one predicts no token.
def test_a_branch_from_its_last_token_has_all_the_same_tokens(crowd, name, tmp_path):
    engine, runs = crowd
    result = next(
        each for each in reversed(runs[name]) if each.of((events.TokenChosen, events.DistributionRead))
    )
    last = result.of((events.TokenChosen, events.DistributionRead))[-1]
    branch = Live.branch(engine, last.run, last.moment, files=required(engine, name, tmp_path)[1])
    tokens = tokens_of(branch.stop())
    assert tokens == tokens_of(result)[: len(tokens)]
    assert len(tokens) >= len(tokens_of(result)) - 1
    assert Past(engine, branch.number).halt.reason == "end"
