"""After the answer to an HTTP request, the engine computes how the conversation's next request will begin."""

import pytest

from engine.protocol import commands, events
from engine.protocol.values import HttpRequest
from tests.support import MODEL, Engine, wait_until
from workbench.client.chat import Answer, Message, Request, default_program
from workbench.client.programs import read_program

HISTORY = [Message("user", "Hi"), Message("assistant", "Hello!"), Message("user", "Name the planets.")]
HTTP = HttpRequest("id", "/v1/chat/completions", "test", "{}", 0, 1)


@pytest.fixture(scope="module")
def exact(quantized_gguf):
    with Engine(MODEL, kv_tokens=512, threads=1) as engine:
        yield engine


def answered(engine, messages, http=None):
    request = Request(messages, settings={"max_tokens": 6, "temperature": 0}, logprobs=0)
    run = engine.client.request(commands.Launch(read_program(default_program()), request=http)).result()
    engine.ask(commands.SendMessage(run, *request.input().texts))
    answer = Answer()
    for event in engine.finish(run).events:
        answer.take(event)
    return answer


def unowned_tokens(engine):
    """Counts the tokens of the passes that no run has submitted."""
    seen = list(engine.events)
    known = {each.pass_id for each in seen if isinstance(each, events.PassSubmitted)}
    batches = (each for each in seen if isinstance(each, events.BatchRan))
    return sum(size for batch in batches for number, size in batch.passes if number not in known)


def test_the_next_turn_computes_only_from_the_users_words_on_and_gets_the_same_bits(exact):
    answered(exact, HISTORY[:1], HTTP)
    answered(exact, HISTORY)
    assert unowned_tokens(exact) == 0, "neither for a first answer, nor for a run without a request"

    first = answered(exact, HISTORY, HTTP)
    # These are the answer's last token, and then "<|im_end|>", "\n", "<|im_start|>", "user" and "\n".
    wait_until(lambda: unowned_tokens(exact) == 6)
    assert exact.ask(commands.ReadStatus()).pools.popitem()[1]["pages"][0] == 0
    messages = [*HISTORY, Message("assistant", first.content), Message("user", "Why?")]
    later = answered(exact, messages)
    assert later.cached_tokens == first.prompt_tokens + 6 + 5
    exact.ask(commands.ForgetPrefixes())
    assert later.logprobs == answered(exact, messages).logprobs
