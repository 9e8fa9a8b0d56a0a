"""Generated turns and chat requests through the engine, on a converted model with two templates."""

import json
import random

import pytest
from tokenizers import AddedToken

from engine.models.convert import convert
from engine.protocol import commands, events
from engine.scheduler.work import PAGE_SIZE
from tests import tiny_models
from tests.support import Engine, in_main

TURNS = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{% if m.reasoning_content %}<think>{{ m.reasoning_content }}"
    "</think>{% endif %}{{ m.content }}{% for c in m.tool_calls %}<|invoke|>{{ c.function | tojson }}{% endfor %}"
    "{{ m.name }}{{ pad_token }}{{ eot_token }}{% endfor %}{{ '<|turn|>assistant\n' if add_generation_prompt }}"
)
TEMPLATES = {"default": "{{ bos_token }}" + TURNS, "tool_use": "{{ bos_token }}{{ tools | tojson }}" + TURNS}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
CALL = {"name": "tide", "arguments": {"port": "the"}}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder, vocabulary = tmp_path_factory.mktemp("conversations"), tiny_models.byte_level()
    vocabulary.add_special_tokens(["<|turn|>", "<|invoke|>", "<|pad|>", "<|eot|>"])
    vocabulary.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>")])
    tokenizer = tiny_models.save(folder, vocabulary)
    options = {"pad_token": "<|pad|>", "extra_special_tokens": {"eot_token": "<|eot|>"}}
    tokenizer = type(tokenizer).from_pretrained(folder, chat_template=TEMPLATES, **options)
    tokenizer.save_pretrained(folder)
    convert(folder, path := folder / "model.gguf", "tiny", "F32", lambda *_: None)
    with Engine(path, kv_tokens=4096, threads=1) as engine:
        engine.reuses = True
        engine.prompt = lambda messages, tools=None: tokenizer.apply_chat_template(
            messages, tools, add_generation_prompt=True, return_dict=False
        )
        engine.tokenizer = tokenizer
        yield engine


@pytest.mark.parametrize("tools", [None, TOOLS], ids=["default", "tool_use"])
def test_templates_get_the_named_tokens_and_tools_pick_their_own_template(lab, tools):
    result = lab.do(
        f"ctx = inferlet.Context(tools={tools})\nctx.user('one')\nctx.fill('')\nreturn ctx.tokens"
    )
    assert result.value == lab.prompt([{"role": "user", "content": "one"}], tools)
    text = lab.tokenizer.decode(result.value)
    assert "one<|pad|><|eot|>" in text
    assert ("tide" in text) == bool(tools)
    assert not result.of(events.Notice)


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (5, "tools must be a list"),
        (TOOLS[0], "not dict"),
        (["add"], "tools[0] must be an object with a name"),
    ],
    ids=["a number", "one definition", "names"],
)
def test_tools_that_are_no_list_of_definitions_are_refused(lab, tools, message):
    assert message in lab.do(f"inferlet.Context(tools={tools})").failure.message


def test_a_generated_call_and_a_typed_one_can_be_answered_alike(lab):
    generated, typed = lab.do(f"""
        contexts = ctx, other = [inferlet.Context(tools={TOOLS}) for _ in range(2)]
        ctx.user("one"), other.user("one")
        for token in ctx.model.tokenize({f"<think>hm</think><|invoke|>{json.dumps(CALL)}"!r}):
            await ctx.generate(1, allowed=[token])
        other.assistant(reasoning="hm", tool_calls=[{CALL}])
        for each in contexts:
            each.tool("four"), each.system("be short"), each.fill("")
        return ctx.tokens, other.tokens
    """).value
    messages = [
        {"role": "user", "content": "one"},
        {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [{"function": CALL}]},
        {"role": "tool", "content": "four", "name": "tide"},
        {"role": "system", "content": "be short"},
    ]
    assert generated == typed == lab.prompt(messages, TOOLS)


def answered(lab, body, **request):
    run = lab.launch(in_main(f"request = await inferlet.chat_request()\nctx = request.context()\n{body}"))
    lab.ask(commands.SendMessage(run, json.dumps(request)))
    return lab.finish(run)


def test_a_chat_that_is_sent_whole_at_each_turn_computes_only_its_new_tokens(lab):
    letters = lab.tokenizer.convert_tokens_to_ids(list("theor"))
    body = f"""
start = len(ctx.tokens)
text = await ctx.generate(80, allowed={letters})
return text, ctx.tokens, start
"""
    messages, earlier, rng = [], [], random.Random(0)
    for words in (70, 3, 70, 1):  # A long message takes another kernel than a short one.
        messages.append({"role": "user", "content": " ".join(rng.choices(["one", "fox", "dogs"], k=words))})
        result = answered(lab, body, messages=messages, tools=TOOLS)
        text, tokens, start = result.value
        assert tokens[: len(earlier)] == earlier
        assert lab.tokenizer.encode(text, add_special_tokens=False) != tokens[start:]
        reused = sum(len(each.tokens) for each in result.of(events.PassSubmitted) if each.reused)
        assert reused >= len(earlier) - PAGE_SIZE
        added = [each for each in result.of(events.TokensAdded) if each.content]
        texts = [lab.tokenizer.decode(each.tokens[slice(*each.content)]) for each in added]
        assert texts == [each["content"] for each in messages]
        messages.append({"role": "assistant", "content": text, "ids": tokens[start:]})
        earlier = tokens


def test_a_request_gives_its_reasoning_and_calls_to_the_template(lab):
    user, result = {"role": "user", "content": "one"}, {"role": "tool", "content": "four"}
    answer = {"role": "assistant", "content": "so", "tool_calls": [{"function": CALL}]}
    tokens = answered(lab, "return ctx.tokens", messages=[user, answer | {"reasoning": "hm"}, result]).value
    assert tokens == lab.prompt([user, answer | {"reasoning_content": "hm"}, result | {"name": "tide"}])
