"""A long conversation's rendering skips work, and must still give the text of the whole template."""

import os
import random
import re
from functools import partial
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from benchmarks.template_families import TOOLS
from engine.backend.text.dialect import Dialect, Memo, Message
from engine.backend.text.edits import common_length
from engine.backend.text.template import ChatTemplate
from engine.backend.text.turns import format_of
from tests.engine.backend import test_chat_turns as turns
from tests.engine.backend.test_chat_styles import STYLES
from tests.engine.backend.test_chat_turns import Talk, pair, said  # noqa: F401


def each(body, before="", after="", items="messages"):
    return f"{before}{{% for m in {items} %}}{body}{{% endfor %}}{after}"


NS = "{% set ns = namespace(n=0, on=true, at=-1) %}"
LAST_QUESTION = NS + each(
    "{% set at = (messages | length - 1) - loop.index0 %}{% if ns.on and m.role == 'user' and tick() %}"
    "{% set ns.on = false %}{% set ns.at = at %}{% endif %}",
    items="messages[::-1]",
)
# These do what vendors' templates do, and a new message must cost them a fixed amount. `tick` counts the work.
QUICK = {
    "plain": each("{{ tick() }}{{ m.role }}:{{ m.content }}", after="{{ '>' if add_generation_prompt }}"),
    "numbered": each(
        "{{ tick() }}{{ loop.index }}{{ '!' if loop.last }}{{ '^' if loop.first }}{{ m.content }}"
    ),
    "counted": each("{{ tick() }}{% set ns.n = ns.n + m.content | length %}{{ ns.n }}", NS, "{{ ns.n }}"),
    "last question": each("{{ tick() }}{{ m.content if loop.index0 > ns.at else '-' }}", LAST_QUESTION),
    "last three": each("{{ tick() }}{{ m.content if messages | length - 3 <= loop.index0 }},"),
    "neighbours": each(
        "{{ tick() }}{{ loop.previtem.role if not loop.first }}{{ loop.nextitem.content if not loop.last }}"
        "{{ messages[loop.index0 + 2].content if loop.index0 + 2 < messages | length }}"
    ),
    "by index": each(
        "{{ tick() }}{{ rest[m].content }}", "{% set rest = messages[1:] %}", items="range(rest | length)"
    ),
    "macro": each(
        "{{ show(m) }}",
        NS
        + "{% macro show(x) %}{{ tick() }}{% set ns.n = ns.n + 1 %}{{ ns.n }}{{ x.content }}{% endmacro %}",
    ),
    "inner loops": each(
        "{% set seen = namespace(role='') %}{% for at in range(loop.index0 - 1, -1, -1) %}{% if not seen.role %}"
        "{{ tick() }}{% set seen.role = messages[at].role %}{{ loop.index }}{% endif %}{% endfor %}{{ seen.role }}"
    ),
}
COUNT = "{% set n = messages | length %}"
# In each of these, a new message can change what an old iteration does.
TRICKY = {
    "total": each("{{ loop.index }}/{{ messages | length }}"),
    "countdown": each("{{ loop.revindex }}"),
    "loop as a value": each("{% set x = loop %}{{ x.length }}"),
    "only at 23": each("{{ m.content if n != 23 }}", COUNT),
    "threshold": each("{{ m.content if n < 25 else 'x' }}{{ 'y' if 21 >= n + 1 }}", COUNT),
    "halves": each("{{ m.content if loop.index0 * 2 > n }},", COUNT),
    "last message": each("{{ messages[-1].content }}"),
    "far ahead": each("{{ messages[loop.index0 + 5] is defined }}{{ messages[12].content if n > 12 }}", COUNT),
    "later ones": each("{{ messages[loop.index:] | selectattr('role', 'eq', 'tool') | list | length }}"),
    "equal to the last": each("{{ m == messages | last }}{{ m in messages[-2:] }}"),
    "prompt": each("{{ add_generation_prompt if loop.index == 3 }}"),
    "true or one": each("{{ x }}", "{% set x = [1 if messages | length is odd else true] %}"),
    "order of keys": each("{{ x }}", "{% set x = {'a': 1, 'b': 1} if messages | length is odd else {'b': 1, 'a': 1} %}"),
    "start of a count": each("{% set ns.n = ns.n + 1 %}{{ ns.n }}", "{% set ns = namespace(n=messages | length // 4) %}"),
    "in a macro": each("{{ outer() }}", "{% macro inner() %}{{ n // 3 }}{% endmacro %}{% macro outer() %}{{ inner() }}{% endmacro %}" + COUNT),
    "in a default": each("{{ f() }}", COUNT + "{% macro f(x=n // 3) %}{{ x }}{% endmacro %}"),
    "two macros": each("{{ f() }}", "{% if messages | length is odd %}{% macro f() %}a{% endmacro %}{% else %}{% macro f() %}b{% endmacro %}{% endif %}"),
    "shadowed": each("{% if m.role == 'user' %}{% set n = 0 %}{% endif %}{{ n > 20 }}", COUNT),
    "renamed namespace": each("{% set x = ns %}{% set x.n = x.n + 1 %}", NS, "{{ ns.n }}"),
    "namespace in a list": each("{% set x = box[0] %}{% set x.n = x.n + 1 %}", NS + "{% set box = [ns] %}", "{{ ns.n }}"),
    "shared at times": each("{% set ns.n = ns.n + 1 %}{{ b.n }}", NS + "{% set b = ns if messages | length is odd else namespace(n=0) %}"),
    "kept namespace": each("{% if loop.first %}{% set ns.at = namespace(n=0) %}{% endif %}{% set x = ns.at %}{% set x.n = x.n + 1 %}{{ x.n }}", NS),
    "kept list": each("{% set ns.n = ns.n + [m.role] %}", "{% set ns = namespace(n=[]) %}", "{{ ns.n }}"),
    "cycler": each("{{ c.current }}{{ c.next() if m.role == 'tool' }}", "{% set c = cycler(1, 2, 3) %}"),
    "joiner": each("{{ j() }}{{ m.content }}", "{% set j = joiner() %}"),
    "generator": each("{{ g | first }}", "{% set g = messages | map(attribute='content') %}"),
    "over a generator": each("{{ m }}{{ g | first }}", "{% set g = messages | map(attribute='role') %}", items="g"),
    "filtered": each("{{ loop.index }}{{ loop.last }}", items="messages if m.role == 'user'"),
    "break": each("{% if loop.index > n - 4 %}{% break %}{% elif m.role == 'tool' %}{% continue %}{% endif %}{{ m.content }}", COUNT),
    "captured": "{% set all %}" + each("{{ m.content }}") + "{% endset %}{{ all | reverse }}",
    "refusing": each("{{ raise_exception('no') if m.role == 'tool' and loop.index == n - 6 }}{{ m.role }}", COUNT),
    "search with work": each("{% set ns.n = ns.n + 1 %}{% if ns.on %}{% set ns.on = false %}{% endif %}", NS, "{{ ns.n }}", "messages[::-1]"),
    "search by item": each("{% if m.name and ns.on %}{{ m.name }}{% endif %}", NS, items="messages[::-1]"),
}  # fmt: skip
FAMILIES = {name: style.template for name, style in STYLES.items()} | {
    name: getattr(turns, name)
    for name in ("BARE", "QWEN", "XML", "MISTRAL", "GEMMA", "HARMONY", "LFM", "INVOKING")
}
ROLES = ["user"] * 4 + ["assistant"] * 4 + ["tool"] * 2 + ["system"]


def outcome(render, *arguments):
    try:
        return render(*arguments)
    except Exception:
        return None


def changed(rng, items, new):
    """Mostly adds to the end. At times, it takes some back, or changes one in the middle."""
    if (roll := rng.random()) < 0.1:
        return items[: max(len(items) - rng.randint(1, 5), 1)]
    if roll < 0.2 and items:
        at = rng.randrange(len(items))
        return [*items[:at], new(items[:at]), *items[at + 1 :]]
    for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
        items = [*items, new(items)]
    return items


@pytest.mark.parametrize("name", [*QUICK, *TRICKY])
def test_a_template_that_is_resumed_gives_the_text_of_transformers(name):
    source, rng = (QUICK | TRICKY)[name].replace("tick()", "1"), random.Random(name)
    template, traces, messages = ChatTemplate(source), {}, [said("user", "a")]
    for _ in range(50):
        messages = changed(
            rng, messages, lambda _: said(rng.choice(ROLES), "x" * rng.randrange(4) + rng.choice("ab"))
        )
        prompt = rng.random() < 0.5
        whole = partial(render_jinja_template, chat_template=source, add_generation_prompt=prompt)
        (theirs,), _ = outcome(whole, [messages]) or ([None], None)
        text, traces = outcome(template.resume, messages, prompt, {}, traces) or (None, traces)
        assert text == theirs
        assert theirs is not None or name == "refusing"


def test_an_iteration_that_reads_the_clock_or_draws_a_number_runs_again():
    messages = [said("user", "a")] * 4
    for call in ("strftime_now('%f')", "range(99999) | random", "lipsum(1)"):
        template = ChatTemplate(each(f"{{{{ {call} if loop.first }}}}"))
        traces = template.resume(messages, False, {}, {})[1]
        assert len({template.resume(messages, False, {}, traces)[0] for _ in range(5)}) > 1


@pytest.mark.parametrize("name", QUICK)
def test_a_late_turn_of_a_context_runs_no_more_of_the_template_than_an_early_one(pair, name, monkeypatch):  # noqa: F811
    source, ticks, counts = QUICK[name] + "{{ messages[-1].content }}<|turn|>", [], []
    talk = Talk(pair, source)
    globals_ = pair.chat._template._environment.globals
    monkeypatch.setitem(globals_, "tick", lambda: ticks.append(1) or ".")
    for turn in range(30):
        ticks.clear()
        talk.add("user", f"fox {turn}")
        talk.prompt()
        pair.draw(pair.expected("there"))
        counts.append(len(ticks))
    assert 0 < counts[29] == counts[12]


def _random_message(rng, earlier):
    """Most come in an order that every template takes."""
    last = earlier[-1] if earlier else Message("assistant")
    usual = "tool" if last.tool_calls else "user" if last.role in ("assistant", "system") else "assistant"
    role = usual if rng.random() < 0.85 else rng.choice(ROLES)
    text = rng.choice(["the fox", " né 中\n", "<think>a</think> b", "<tool_response>c</tool_response>", ""])
    if role != "assistant":
        return Message(role, text)
    return Message(role, text, rng.choice(["", "hm"]), (turns.TIDE,) * rng.choice([0, 0, 0, 1, 2]))


def check_against_whole_renderings(source, arguments, steps):
    """Returns the greatest number of messages that the template has taken."""
    dialect = Dialect(ChatTemplate(source, "<s>", "</s>"), format_of(source, None), arguments)
    rng, messages, memo, longest = random.Random(source), [], Memo(), 0
    for _ in range(steps):
        tried, prompt = (
            changed(rng, messages, lambda earlier: _random_message(rng, earlier)),
            rng.random() < 0.5,
        )
        for _ in range(2):  # Some templates print the time, which may have moved on.
            text, later = outcome(dialect.resume, tried, prompt, memo) or (None, memo)
            if text == (whole := outcome(dialect.render, tried, prompt)):
                break
        assert text == whole
        if text is not None:
            messages, memo, longest = tried, later, max(longest, len(tried))
    return longest


@pytest.mark.parametrize("arguments", [{}, {"tools": turns.TOOLS}], ids=["without tools", "with tools"])
@pytest.mark.parametrize("name", FAMILIES)
def test_calls_results_and_system_texts_are_shaped_as_in_a_whole_rendering(name, arguments):
    assert check_against_whole_renderings(FAMILIES[name], arguments, 70) > 20


@pytest.mark.slow
@pytest.mark.skipif("PIE_TEMPLATES" not in os.environ, reason="needs a folder of templates in PIE_TEMPLATES")
@pytest.mark.parametrize("arguments", [{}, {"tools": TOOLS, "enable_thinking": True}])
def test_vendors_templates_give_the_text_of_a_whole_rendering(arguments):
    """The folder may be `models/templates` in llama.cpp's source."""
    paths = sorted(Path(os.environ["PIE_TEMPLATES"]).glob("*.jinja"))
    lengths = [check_against_whole_renderings(path.read_text("utf-8"), arguments, 60) for path in paths]
    assert sum(length > 20 for length in lengths) > len(paths) * 0.75


@pytest.mark.parametrize("name", ["Qwen3", "numbered"])
def test_every_prompt_of_a_long_chat_has_the_tokens_of_transformers(pair, name):  # noqa: F811
    rewriting = LAST_QUESTION.replace(" and tick()", "") + each(
        "<|turn|>{{ loop.index }}{{ '*' if loop.index0 >= ns.at }}<|user|>{{ m.content }}<|stop|>",
        after=turns.PROMPT,
    )
    talk, messages = Talk(pair, rewriting if name == "numbered" else STYLES[name].template), []
    for turn in range(20):
        talk.add("user", question := f"né 中 {turn}")
        messages.append(said("user", question))
        assert talk.prompt() == talk.expected(*messages)
        pair.draw(pair.expected("the fox"))
        messages.append(said("assistant", "the fox"))


def test_the_start_of_a_spelling_is_found_without_reading_the_text_before_it(tmp_path):
    spellings, rng = ["<a<a<", "<a>", "a<a", "<a>>b"], random.Random(0)
    vocabulary = turns.tiny_models.qwen()
    vocabulary.add_special_tokens(spellings)
    tokenizer = turns.Pair(tmp_path, vocabulary).ours
    pattern = re.compile("|".join(sorted(spellings, key=len, reverse=True)))
    for _ in range(200):
        text = "".join(rng.choices(["<a", "<", "a", ">", "b"], k=12))
        inside = {at: found.start() for found in pattern.finditer(text) for at in range(*found.span())}
        for at in range(len(text) + 1):
            assert tokenizer.spelling_start(text, at) == inside.get(at, at)
            assert common_length(text, text[:at] + "?" + text[at:]) == common_length(text[:at], text) == at
