"""Raw prompts, log-probabilities and reused pages in the chat contract, against transformers."""

import pytest

from engine.protocol import commands, events
from engine.protocol.errors import EngineError
from tests import tiny_families
from tests.engine.debug.support import Past
from tests.inferlets.chatting import HI, IDS, MANUALS_PROGRAM, answered
from tests.reference import Reference
from tests.scripted_model import STOP, token
from tests.support import Engine
from workbench.client import chat
from workbench.client.chat import Message, Request
from workbench.client.programs import read_program

GREEDY = {"temperature": 0}
TEXT = "<|im_start|>The café of Saint-Malo is on the "


def assert_as_transformers(entries, tokens, reference, count):
    """`entries` are those of the last of `tokens`."""
    rows = reference.logprobs(tokens)[-len(entries) - 1 : -1]
    assert [each.id for each in entries] == tokens[-len(entries) :]
    for entry, row in zip(entries, rows, strict=True):
        assert entry.logprob == pytest.approx(row[entry.id], abs=2e-3)
        listed = [each.logprob for each in entry.top]
        assert listed == pytest.approx(sorted(row, reverse=True)[:count], abs=2e-3)
        assert listed == pytest.approx([row[each.id] for each in entry.top], abs=2e-3)
        assert all(each.logprob == entry.logprob for each in entry.top if each.id == entry.id)


def test_a_text_prompt_is_continued_as_transformers_does(engine, reference):
    answer = answered(engine, Request(prompt=TEXT, settings=GREEDY | {"max_tokens": 4}, logprobs=20))
    prompt = reference.encode(TEXT)
    assert (answer.prompt_tokens, answer.ids) == (len(prompt), reference.greedy(prompt, 4))
    assert answer.content == reference.tokenizer.decode(answer.ids)
    assert_as_transformers(answer.logprobs, prompt + answer.ids, reference, 20)
    assert all(each.logprob == max(rival.logprob for rival in each.top) for each in answer.logprobs)
    assert [part.content.encode() for part in answer.parts] == [each.piece for each in answer.logprobs]
    assert all(len(part.logprobs) == 1 for part in answer.parts)


def test_an_echo_scores_each_token_of_the_prompt_and_computes_each_once(engine, reference, x):
    prompt = x[:80]
    answer = answered(
        engine, Request(prompt=prompt, settings=GREEDY | {"max_tokens": 1}, logprobs=1, echo=True)
    )
    first, *scored = answer.echo
    assert (first.id, first.logprob, len(scored), len(answer.logprobs)) == (prompt[0], None, 79, 1)
    assert_as_transformers(scored + answer.logprobs, prompt + answer.ids, reference, 1)
    assert b"".join(each.piece for each in answer.echo).decode() == reference.tokenizer.decode(prompt)
    assert sum(len(each.tokens) for each in answer.result.of(events.PassSubmitted)) == len(prompt)


def test_a_hybrid_that_wants_a_bos_gets_it_before_text_and_not_before_ids():
    folder, path = tiny_families.saved("lfm2")
    reference = Reference(folder)
    text = "One, two, three, four: the quick brown fox. " * 4
    tokens = reference.encode(text)
    with Engine(path, kv_type="f32", kv_tokens=1024, threads=1) as engine:
        for prompt, expected in ((text, tokens), (tokens[1:], tokens[1:])):
            request = Request(prompt=prompt, settings=GREEDY | {"max_tokens": 1}, logprobs=2, echo=True)
            answer = answered(engine, request)
            assert [each.id for each in answer.echo] == expected
            following = [each.id for each in answer.logprobs]
            assert_as_transformers(answer.echo[1:] + answer.logprobs, expected + following, reference, 2)
        model = engine.wait_for(events.ModelLoaded).model.name
        found = [engine.ask(commands.Tokenize(model, text, add_special)) for add_special in (True, False)]
    assert found == [tokens, tokens[1:]]


@pytest.mark.slow
def test_a_long_echo_comes_in_slices_that_join(engine, reference, x):
    prompt = (x * 5)[:2200]
    answer = answered(engine, Request(prompt=prompt, settings={"max_tokens": 0}, logprobs=2, echo=True))
    assert [len(part.echo) for part in answer.parts] == [1, 2048, 151]
    assert_as_transformers(answer.echo[2000:], prompt, reference, 2)


def test_a_chats_log_probabilities_are_the_models_own_whatever_the_sampler(engine, reference):
    settings = {"max_tokens": 5, "temperature": 1.5, "top_k": 4, "repetition_penalty": 1.5}
    answer = answered(engine, Request([HI], settings=settings, logprobs=3))
    tokens = reference.chat(("user", "Hi"), prompt=True) + answer.ids
    assert_as_transformers(answer.logprobs, tokens, reference, 3)


def test_generate_and_score_list_the_likeliest_tokens(engine, reference):
    body = """
    ctx = inferlet.Context()
    ctx.fill("One, two,")
    scores = await ctx.score(" seven, eight", top_logprobs=3)
    text = await ctx.fork().generate(3, 0, top_logprobs=3, drafter=lambda _: [ctx.model.tokenize(" three, five")])
    plain = await ctx.generate(3, 0, stop=",")
    listed = [[each.ids, [list(top.items()) for top in each.top_logprobs]] for each in (scores, text)]
    return listed, plain.top_logprobs, plain.stop_string, ctx.model.pieces(scores.ids[:1]) == [b" seven"]
    """
    listed, *rest = engine.do(body).value
    assert rest == [[], ",", True]
    for ids, tops in listed:
        rows = reference.logprobs(reference.encode("One, two,") + ids)[-4:-1]
        for top, row in zip(tops, rows, strict=True):
            assert dict(top) == pytest.approx({each: row[each] for each in row.argsort()[-3:]}, abs=2e-3)


@pytest.mark.parametrize("source", [None, MANUALS_PROGRAM], ids=["default", "manual"])
def test_after_an_echo_even_a_stop_token_has_its_entry(scripted, source):
    answer = answered(
        scripted, Request(prompt="XYZ", settings={"max_tokens": 1}, logprobs=1, echo=True), source
    )
    assert [each.piece for each in answer.echo] == [b"X", b"Y", b"Z"]
    assert ([each.id for each in answer.logprobs], answer.content) == ([token(STOP)], "")
    assert not answered(scripted, Request(prompt="XYZ", logprobs=1), source).logprobs


@pytest.mark.parametrize(("prompt", "values"), [("XYZ", [None, 0, 0]), ("X", [None])])
def test_an_echo_needs_no_answer_and_without_log_probabilities_no_pass(scripted, prompt, values):
    scored = answered(scripted, Request(prompt=prompt, settings={"max_tokens": 0}, logprobs=0, echo=True))
    assert [each.logprob for each in scored.echo] == pytest.approx(values, abs=1e-6)
    assert (scored.logprobs, scored.finish_reason) == ([], "length")
    bare = answered(scripted, Request(prompt=prompt, settings={"max_tokens": 0}, echo=True))
    assert b"".join(each.piece for each in bare.echo).decode() == prompt
    assert not bare.result.of(events.PassSubmitted)


@pytest.mark.parametrize(
    ("settings", "ids"),
    [
        ({"stop": "YZ"}, IDS[:-2]),
        ({"stop": "YQ"}, IDS),
        ({"stop": "\n</"}, [*IDS[:6], token("f")]),  # The stop string begins inside a token.
        ({"thinking_budget": 2, "regex": "X"}, None),
    ],
)
def test_the_entries_are_those_of_the_tokens_that_the_answer_keeps(scripted, settings, ids):
    answer = answered(scripted, Request([HI], settings=settings, logprobs=2))
    assert answer.ids == (ids or answer.ids)
    drawn = IDS[: len(ids)] if ids else answer.ids  # A token that was cut has its entry as it was drawn.
    assert [each.id for each in answer.logprobs] == drawn
    assert {len(each.top) for each in answer.logprobs} == {2}
    assert Past(scripted, answer.result.events[0].run).visit.value == answer.result.text


def test_an_answer_that_is_complete_at_its_limit_stops_in_a_replay_too(scripted):
    answer = answered(scripted, Request(prompt="X", settings={"regex": "YZ", "max_tokens": 2}))
    assert (answer.content, answer.finish_reason) == ("YZ", "stop")
    assert Past(scripted, answer.result.events[0].run).visit.value == answer.result.text


def test_an_answer_that_comes_back_as_text_reuses_its_pages(engine):
    engine.ask(commands.ForgetPrefixes())
    messages = [Message("user", "Name the planets, and say a little about each. " * 7)]
    first = answered(engine, Request(messages, settings=GREEDY | {"max_tokens": 70}))
    messages += [Message("assistant", first.content), Message("user", "Thanks")]
    second = answered(engine, Request(messages, settings={"max_tokens": 1}))
    computed = first.prompt_tokens + first.completion_tokens - 1
    assert (first.cached_tokens, second.cached_tokens) == (0, computed)


@pytest.mark.parametrize("echo", [False, True])
def test_a_stop_in_a_long_prefill_drops_the_rest_of_it(engine, x, echo):
    run = engine.launch(read_program(chat.default_program()))
    request = Request(prompt=(x * 9)[:4000], logprobs=1, echo=echo)
    engine.ask(commands.SendMessage(run, request.input().texts[0]))
    engine.wait_for(events.PassSubmitted, run)
    engine.ask(commands.Stop(run))
    stopped = engine.finish(run)
    assert answered(engine, Request(prompt=x[:40], settings={"max_tokens": 1})).finish_reason
    ran = [each for each in engine.events if isinstance(each, events.BatchStarted)]
    own = {each.pass_id for each in stopped.of(events.PassSubmitted)}
    assert not [each for each in ran if each.seq > stopped.events[-1].seq and own & set(dict(each.passes))]
    assert sum(count for batch in engine.batches(stopped) for _, count in batch) < 4000
    assert [pools["pages"][0] for pools in engine.ask(commands.ReadStatus()).pools.values()] == [0]


def test_the_tokenizers_commands_agree_with_transformers(engine, reference):
    model, tokenizer = next(iter(engine.ask(commands.ReadStatus()).pools)), reference.tokenizer
    assert engine.ask(commands.Tokenize(model, TEXT)) == (ids := reference.encode(TEXT))
    assert engine.ask(commands.Detokenize(model, ids)) == TEXT
    named = tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.chat_template
    assert engine.ask(commands.ReadTokenizer(model)) == commands.TokenizerInfo(*named)
    with pytest.raises(EngineError, match="not in the vocabulary"):
        engine.ask(commands.Detokenize(model, [-1]))
    with pytest.raises(EngineError, match="the limit is"):
        engine.ask(commands.Tokenize(model, "a" * (5 << 20)))
