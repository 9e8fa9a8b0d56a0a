"""What the gallery says of its examples before a run holds on a model with recurrent layers."""

from typing import get_args

import pytest

from engine.protocol import commands, events
from engine.protocol.features import Feature, refusal
from inferlets import NEEDS
from tests import tiny_families
from tests.inferlets.autoencoders import required
from tests.inferlets.test_gallery_together import REQUEST, SMALL
from tests.support import Hosting
from workbench.client.environment import RunEnvironment
from workbench.client.programs import examples, read_program
from workbench.client.tools import Toolbox
from workbench.state.workspace.gallery import obstacles

QUICK = "contrastive", "ngram_speculation", "sliding_window", "attention_sink"
CASES = [
    pytest.param(family, name, marks=[pytest.mark.slow] * (family != "qwen3_5_text" or name not in QUICK))
    for family in ("qwen3_5_text", "lfm2")
    for name in examples()
]
ARGUMENTS = SMALL | {"window": "4", "budgets": "4"}


@pytest.fixture(scope="module")
def hybrid(request):
    with Hosting(tiny_families.saved(request.param)[1], kv_tokens=16384, threads=1) as engine:
        yield engine


def test_needs_name_real_examples_and_features():
    assert set(NEEDS) <= set(examples())
    assert {each for needs in NEEDS.values() for each in needs} <= set(get_args(Feature))


@pytest.mark.parametrize(("hybrid", "name"), CASES, indirect=["hybrid"], scope="module")
def test_an_example_runs_unless_the_gallery_gives_the_engines_refusal(hybrid, name, tmp_path):
    host = RunEnvironment(tools=Toolbox.from_file(examples()["tool_agent"].with_name("tools") / "example.py"))
    program, model = read_program(examples()[name]), hybrid.wait_for(events.ModelLoaded).model
    parameters = hybrid.ask(commands.Describe(program)).signature.parameters
    small = [f"{each.flag}={ARGUMENTS[each.name]}" for each in parameters if each.name in ARGUMENTS]
    arguments, files = required(hybrid, name, tmp_path)
    number = hybrid.start(host, program, *small, *arguments, files=files)
    if name in ("chat", "messaging", "assistant", "best_opening"):
        hybrid.ask(commands.SendMessage(number, "Hello" if name in ("chat", "messaging") else REQUEST))
    hybrid.client.request(commands.CloseInput(number))
    hybrid.client.request(commands.CloseInput(number, blobs=True))
    failure = hybrid.finish(number).failure
    if name in obstacles({model.name: model}):
        assert any(refusal(model.name, feature) in failure.traceback for feature in NEEDS[name])
    else:
        assert failure is None, failure.traceback
