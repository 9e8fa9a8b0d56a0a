"""Generated turns, system texts and markers, with templates in the style of several families."""

import json
import random

import jinja2
import minijinja
import pytest
from tokenizers import AddedToken

from engine.backend.text.chat import Chat, Conversation
from engine.backend.text.dialect import Dialect, Message
from engine.backend.text.pie_template import appending_template
from engine.backend.text.template import ChatError, ChatTemplate
from tests import tiny_models
from tests.engine.backend.test_tokenizers import Pair, sentencepiece

SPECIAL = (
    "<|turn|> <|stop|> <|invoke|> <|result|> <|user|> <|assistant|> <|im_start|> <|im_end|> <|start|> <|channel|> "
    "<|message|> <|end|> <|call|> [INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] <|tool_call> "
    '<tool_call|> <|"|> <|tool_call_start|> <|tool_call_end|>'
)
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
EACH, END = "{% for m in messages %}", "{% endfor %}"
PROMPT = "{{ '<|turn|>' if add_generation_prompt }}"
BARE = EACH + "<|turn|>{{ m.role }}:{{ m.content }}<|stop|>" + END + PROMPT

# The reasoning is kept only after the last question.
QWEN = (
    "{{ tools | tojson if tools }}" + EACH + "<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and not messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}{% for c in m.tool_calls %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>{{ '\n' }}" + END + "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
XML = QWEN.replace(
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}',
    "<function={{ c.function.name }}>\n{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>\n"
    "{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}</function>",
)
MISTRAL = (
    EACH + "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% elif m.role == 'tool' %}"
    "{{ raise_exception('bad id') if m.tool_call_id | length != 9 }}<|result|>{{ m.tool_call_id }}{{ m.content }}"
    "[/TOOL_RESULTS]{% else %}{% if m.content is string %}{{ m.content }}{% else %}{% for b in m.content %}"
    "{{ b.text if b.type == 'text' else '[THINK]' + b.thinking + '[/THINK]' }}{% endfor %}{% endif %}"
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]"
    "{{ c.function.arguments | tojson }}{% endfor %}</s>{% endif %}" + END
)
GEMMA = (
    '{% macro v(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is mapping %}{{ "{" }}'
    "{% for k, y in x | dictsort %}{{ k }}:{{ v(y) }}{{ ',' if not loop.last }}{% endfor %}}{% elif x is sequence %}"
    "[{% for y in x %}{{ v(y) }}{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ x | tojson }}{% endif %}"
    "{% endmacro %}{% for m in messages if m.role != 'tool' %}<|turn|>{{ m.content }}{% for c in m.tool_calls %}"
    "<|tool_call>call:{{ c.function.name }}{{ v(c.function.arguments) }}<tool_call|>"
    "{% for r in messages if r.tool_call_id == c.id %}<|result|>{{ r.name }}={{ r.content }}{% endfor %}{% endfor %}"
    "<|stop|>" + END + PROMPT
)
HARMONY = (
    EACH + "{{ raise_exception('tags') if '<|channel|>' in m.content }}{% if m.tool_calls %}"
    "{{ raise_exception('both') if m.content and m.thinking }}{% if m.thinking %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}<|start|>assistant "
    "to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>{% else %}<|start|>{{ m.name or m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
LFM = (
    "{{ 'List of tools: ' ~ tools | tojson if tools }}" + EACH + "<|im_start|>{{ m.role }}\n{{ m.content }}"
    "<|im_end|>" + END + "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
INVOKING = (
    EACH
    + "{% if m.role == 'tool' %}{{ raise_exception('no id') if m.tool_call_id is not defined }}<|result|>"
    "{{ m.content }}{% else %}<|turn|>{{ m.content }}{% for c in m.tool_calls %}<|invoke|>{{ c.function | tojson }}"
    "{% endfor %}{% endif %}<|stop|>" + END + PROMPT
)
THINKING = (
    EACH + "{{ '<|user|>' if m.role == 'user' else '<|assistant|></think>' }}{{ m.content }}<|stop|>" + END
) + "{{ '<|assistant|><think>' if add_generation_prompt }}"

TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
TIDE = {"name": "tide", "arguments": {"port": " the fox"}}
ARGUMENTS = json.dumps(TIDE["arguments"])


class Talk:
    """A conversation on one template. `say` appends an answer as drawn tokens."""

    def __init__(self, pair, source, **arguments):
        self.pair, self.source, self.arguments = pair, source, arguments
        pair.chat = Chat(pair.ours, ChatTemplate(source, "<s>", "</s>"))
        pair.conversation, pair.tokens, pair.picked = Conversation(arguments), [], []

    def add(self, role, *fields):
        return self.pair.apply(self.pair.chat.add_messages, Message(role, *fields))

    def say(self, text):
        self.prompt()
        self.pair.draw(self.pair.expected(text))

    def prompt(self, *beginning):
        self.pair.apply(self.pair.chat.open_answer, *beginning)
        return self.pair.tokens[:]

    def shown(self, *beginning):
        return self.pair.ours.decode(self.prompt(*beginning))

    def expected(self, *messages):
        options = {"chat_template": self.source, "add_generation_prompt": True, "return_dict": False}
        return self.pair.theirs.apply_chat_template(list(messages), **options, **self.arguments)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    tokenizer = tiny_models.qwen()
    tokenizer.add_special_tokens(SPECIAL.split())
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in MARKERS])
    return Pair(tmp_path_factory.mktemp("turns"), tokenizer)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(call_id="c00010000", content="", call=TIDE, **more):
    return said(
        "assistant", content, tool_calls=[{"id": call_id, "type": "function", "function": call}], **more
    )


CALLS = {
    "JSON in tags": (
        QWEN,
        f"<think>\nhm\n</think>\n\n<tool_call>\n{json.dumps(TIDE, separators=(',', ':'))}\n</tool_call>",
        calling(reasoning_content="hm"),
    ),
    "XML": (
        XML,
        "so<tool_call>\n<function=tide>\n<parameter=port>\n the fox\n</parameter>\n</function>\n</tool_call>",
        calling(content="so"),
    ),
    "the model's own id, and reasoning as a block": (
        MISTRAL,
        f"[THINK]hm[/THINK][TOOL_CALLS]tide[CALL_ID]aB3dE5gH7[ARGS]{ARGUMENTS}",
        calling("aB3dE5gH7", [{"type": "thinking", "thinking": "hm"}]),
    ),
    "a result that only its call shows": (
        GEMMA,
        '<|tool_call>call:tide{port:<|"|> the fox<|"|>}<tool_call|>',
        calling(),
    ),
    "channels": (
        HARMONY,
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>commentary to=functions.tide json"
        f"<|message|>{ARGUMENTS}",
        calling(thinking="hm"),
    ),
    "a form that only the template shows": (INVOKING, f"<|invoke|>{json.dumps(TIDE)}", calling()),
    "a template that reads no calls": (
        LFM,
        text := "<|tool_call_start|>[tide(port=' the fox')]<|tool_call_end|>",
        said("assistant", text),
    ),
}


@pytest.mark.parametrize(("source", "generated", "parsed"), CALLS.values(), ids=CALLS)
def test_a_result_after_a_generated_call_gives_the_tokens_of_transformers(pair, source, generated, parsed):
    talk = Talk(pair, source, tools=TOOLS)
    talk.add("user", "one")
    talk.say(generated)
    talk.add("tool", "four")
    call_id = parsed.get("tool_calls", [{"id": ""}])[0]["id"]
    messages = said("user", "one"), parsed, said("tool", "four", name="tide", tool_call_id=call_id)
    assert talk.prompt() == talk.expected(*messages)
    assert "four" in pair.ours.decode(pair.tokens)
    pair.draw(pair.expected("<|channel|>final<|message|>" * (source == HARMONY) + "dogs"))
    talk.add("user", "two")
    assert talk.prompt() == talk.expected(*messages, said("assistant", "dogs"), said("user", "two"))


@pytest.mark.parametrize(("generated", "content"), [("Adding up.</think>Four.", "Four."), ("Adding", "")])
def test_reasoning_never_becomes_the_answer(pair, generated, content):
    talk = Talk(pair, THINKING)
    talk.add("user", "one")
    talk.say(generated)
    talk.add("user", "two")
    assert talk.shown() == (
        f"<|user|>one<|stop|><|assistant|></think>{content}<|stop|><|user|>two<|stop|><|assistant|><think>"
    )


@pytest.mark.parametrize("source", [QWEN, MISTRAL])
def test_a_broken_call_stays_content_with_the_tokens_that_were_drawn(pair, source):
    talk = Talk(pair, source)
    talk.add("user", "one")
    talk.say(text := '<tool_call>\n{"name": [TOOL_CALLS]the')
    length = len(pair.tokens)
    assert talk.add("user", "two").keep == length
    assert talk.prompt() == talk.expected(said("user", "one"), said("assistant", text), said("user", "two"))


@pytest.mark.parametrize("refuses", [False, True])
def test_a_users_text_joins_the_result_before_it_only_where_the_template_refuses_that_order(pair, refuses):
    check = (
        "{{ raise_exception('order') if m.role == 'user' and loop.index0 and loop.previtem.role == 'tool' }}"
    )
    talk = Talk(pair, MISTRAL.replace(EACH, EACH + check * refuses, 1))
    for message in (("user", "one"), ("assistant", "", "", (TIDE,)), ("tool", "a"), ("user", "two")):
        talk.add(*message)
    result = said("tool", "a\n\ntwo" if refuses else "a", tool_call_id="c00010000")
    assert talk.prompt() == talk.expected(
        said("user", "one"), calling(), result, *[said("user", "two")] * (not refuses)
    )


def test_typed_calls_take_the_shape_that_the_template_can_show(pair):
    other = {"name": "dogs", "arguments": {}}
    talk = Talk(pair, HARMONY)
    for message in (("user", "one"), ("assistant", "so", "hm", (TIDE, other)), ("tool", "a"), ("tool", "b")):
        talk.add(*message)
    assert talk.prompt() == talk.expected(
        said("user", "one"),
        *(calling(thinking="hm\n\nso"), said("tool", "a", name="tide")),
        *(calling(call=other), said("tool", "b", name="dogs")),
    )
    talk = Talk(pair, LFM)
    talk.add("assistant", "", "", (TIDE,))
    assert talk.shown().count('<|tool_call_start|>[tide(port=" the fox")]<|tool_call_end|>') == 1
    assert pair.expected("<|tool_call_start|>")[0] in pair.tokens

    only_none = "{% for m in messages if m.content is none %}<|invoke|>{% for c in m.tool_calls %}"
    talk = Talk(pair, only_none + "{{ c.function.name + c.function.arguments }}" + END + END)
    talk.add("assistant", "", "", (TIDE,))
    assert talk.shown() == f"<|invoke|>tide{ARGUMENTS}"


def test_a_template_that_knows_no_tools_gets_them_in_its_system_text_and_results_from_the_user(pair):
    talk = Talk(pair, BARE.replace("in messages", "in messages if m.role != 'tool'"), tools=TOOLS)
    talk.add("system", "be short")
    talk.add("user", "one")
    talk.say(call := f"<tool_call>\n{json.dumps(TIDE)}\n</tool_call>")
    talk.add("tool", "four")
    system, *rest = talk.shown().split("<|stop|><|turn|>")
    assert system.startswith("<|turn|>system:be short\n\n")
    assert json.dumps(TOOLS[0]["function"]) in system
    assert rest == ["user:one", f"assistant:{call}", "user:<tool_response>\nfour\n</tool_response>", ""]


@pytest.mark.parametrize(
    ("source", "role"),
    [(GEMMA, "tool"), (BARE.replace("in messages", "in messages if m.role == 'user'"), "assistant")],
)
def test_a_message_that_the_template_would_drop_is_refused_and_changes_nothing(pair, source, role):
    talk = Talk(pair, source)
    talk.add("user", "a")
    with pytest.raises(ChatError, match=f"would drop this {role} message"):
        talk.add(role, "a")
    assert talk.prompt() == talk.expected(said("user", "a"))
    with pytest.raises(ChatError, match="would drop"):
        pair.apply(pair.chat.add_messages, Message("user", "b"), Message(role, "c"), Message("user", "d"))


REFUSES = "{% for m in WHICH if m.role == 'system' %}{{ raise_exception('no') }}{% endfor %}" + BARE
NO_SYSTEM, ONLY_FIRST = REFUSES.replace("WHICH", "messages"), REFUSES.replace("WHICH", "messages[1:]")
DROPS_LATER = BARE.replace("<|turn|>{{", "{% if loop.first or m.role != 'system' %}<|turn|>{{").replace(
    "<|stop|>", "<|stop|>{% endif %}"
)


@pytest.mark.parametrize(
    ("source", "given", "shown"),
    [
        (NO_SYSTEM, "system:a system:b user:c", "user:a+b+c"),
        (NO_SYSTEM, "user:a system:b", "user:a+b"),
        (ONLY_FIRST, "system:a system:b user:c", "system:a+b user:c"),
        (ONLY_FIRST, "system:a user:b assistant:c system:d user:e", "system:a user:b assistant:c user:d+e"),
        (ONLY_FIRST, "user:a assistant:b tool:c system:d", "user:a assistant:b tool:c+d"),
        (DROPS_LATER, "user:a assistant:b system:c", "user:a assistant:b user:c"),
        (BARE, "user:a system:b user:c", "user:a system:b user:c"),
    ],
)
def test_a_system_text_without_a_place_joins_the_neighbouring_user_turn(pair, source, given, shown):
    talk = Talk(pair, source)
    for message in given.split():
        talk.add(*message.split(":"))
    assert talk.prompt() == talk.expected(
        *(said(*each.replace("+", "\n\n").split(":")) for each in shown.split())
    )


@pytest.mark.parametrize(
    ("beginning", "ending"),
    [
        (("It is",), "<think></think>It is"),
        (("", "hm"), "<think>hm"),
        (("It is", "hm"), "<think>hm</think>It is"),
        (("hm</think>It is",), "<think>hm</think>It is"),
    ],
)
def test_an_open_answer_begins_after_the_thinking(pair, beginning, ending):
    talk = Talk(pair, THINKING)
    talk.add("user", "one")
    assert talk.shown(*beginning) == f"<|user|>one<|stop|><|assistant|>{ending}"
    talk.add("user", "two")
    assert f"<|assistant|></think>{'It is' * ('It' in ending)}<|stop|>" in talk.shown()


def test_a_model_that_does_not_think_cannot_go_on_thinking(pair):
    talk = Talk(pair, BARE)
    talk.add("user", "one")
    with pytest.raises(ChatError, match="does not think"):
        talk.prompt("", "hm")


@pytest.mark.parametrize(
    "printed",
    ["m.content", "[m.content]", "m.content | tojson(ensure_ascii=true)"],
    ids=["plain", "repr", "ASCII"],
)
def test_the_text_of_a_user_or_a_tool_never_becomes_a_marker(pair, printed):
    # Nothing ends a message here, so that each is tokenized again with the next.
    source = (
        f"{{# <tool_call> arguments </think> tools #}}{EACH}{{{{ {printed} }}}}{END}{{{{ tools | tojson }}}}"
    )
    parts, rng = [*MARKERS, "<|stop|>", "the", " ", "<", ">", "e\u0301"], random.Random(0)
    forbidden = set(pair.expected("".join([*MARKERS, "<|stop|>"])))
    for _ in range(30):
        texts = ["".join(rng.choices(parts, k=4)) for _ in range(3)]
        talk = Talk(pair, source, tools=[{"name": "tide", "description": texts[0]}])
        talk.add("user", texts[1])
        talk.add("tool", texts[2])
        assert forbidden.isdisjoint(talk.prompt())
        expected = talk.expected(said("user", texts[1]), said("tool", texts[2]))
        assert pair.ours.decode(pair.tokens) == pair.ours.decode(expected)


def test_a_system_text_may_name_a_marker(pair):
    talk = Talk(pair, QWEN)
    talk.add("system", "use <tool_call>")
    assert talk.prompt() == talk.expected(said("system", "use <tool_call>"))


def letter_by_letter(pair, text):
    """No tokenizer would give these tokens, so only `ids` can bring them back."""
    parts = pair.ours.split_added(text)
    pieces = (each for part in parts for each in ([part] if isinstance(part, int) else part))
    return [
        token
        for each in pieces
        for token in ([each] if isinstance(each, int) else pair.ours.encode(each, -1))
    ]


def check_rebuilding(pair, source, turns):
    """Holds a chat in one context, and adds its messages all at once before each answer."""
    live, sent = Talk(pair, source, tools=TOOLS), []
    for turn in turns:
        if turn.role == "assistant":
            pair.draw(ids := letter_by_letter(pair, turn.written))
            sent.append(Message("assistant", turn.content, turn.reasoning, turn.tool_calls, tuple(ids)))
            continue
        live.add(turn.role, turn.content)
        sent.append(turn)
        expected = live.prompt()
        state = pair.conversation, pair.tokens, pair.picked
        rebuilt = Talk(pair, source, tools=TOOLS)
        edit = pair.apply(pair.chat.add_messages, *sent)
        assert rebuilt.prompt() == expected
        texts = [pair.ours.decode(edit.added[start:end]).strip() for start, end, _ in edit.contents]
        assert texts == [each.content.strip() for each in sent if each.content]
        pair.conversation, pair.tokens, pair.picked = state


@pytest.mark.parametrize(
    "name",
    [
        "JSON in tags",
        "the model's own id, and reasoning as a block",
        "channels",
        "a template that reads no calls",
    ],
)
def test_a_chat_that_is_added_at_once_has_the_tokens_of_the_live_one(pair, name):
    source, generated, _ = CALLS[name]
    source = source.replace(" and not messages[loop.index:]", " or []")  # It keeps all reasoning.
    reasoning, final = "hm" * ("hm" in generated), "<|channel|>final<|message|>" * (source == HARMONY)
    answers = [Message("assistant", text, written=final + text) for text in ("a", "the né 中 other ", "the")]
    call = Message("assistant", "", reasoning, (TIDE,), written=generated)
    turns = [
        Message("user", "a"),
        answers[0],
        Message("user", "the"),
        call,
        Message("tool", "the"),
        answers[1],
    ]
    check_rebuilding(pair, source, [*turns, Message("user", "t"), answers[2], Message("user", "the")])


@pytest.mark.parametrize("form", ["legacy", "first", "always"])
def test_so_it_has_with_sentencepiece(tmp_path, form):
    pair = Pair(tmp_path, sentencepiece(form))
    answer = Message("assistant", " the other" if form != "legacy" else "the other", written=" the other")
    source = EACH + "{{ '[INST]' + m.content + '[/INST]' if m.role == 'user' else m.content + '</s>' }}" + END
    check_rebuilding(
        pair, f"{source}{{# tools #}}", [Message("user", "the"), answer] * 2 + [Message("user", "the")]
    )


def test_a_marker_that_the_model_only_quotes_stays_text(pair):
    quote = [token for letter in "a </think> tag" for token in pair.expected(letter)]
    live = Talk(pair, THINKING)
    live.add("user", "one")
    live.say("hm</think>")
    pair.draw(quote)
    live.add("user", "two")
    assert "<|assistant|></think>a </think> tag<|stop|>" in live.shown()
    assert pair.tokens.count(*pair.expected("</think>")) == 1

    rebuilt = Talk(pair, QWEN)
    rebuilt.add("user", "</think>")
    edit = rebuilt.add("assistant", "a </think> tag", "", (), tuple(quote))
    assert [edit.added[start:end] for start, end in edit.picked] == [quote]


def test_ids_that_do_not_spell_their_message_are_passed_over(pair):
    talk = Talk(pair, QWEN)
    talk.add("user", "one")
    talk.add("assistant", "dogs", "", (), tuple(pair.expected("the<|im_end|>dogs")))
    assert talk.prompt() == talk.expected(said("user", "one"), said("assistant", "dogs"))


def test_the_template_renders_as_often_for_400_messages_as_for_4(pair, monkeypatch):
    counts, render = [], Dialect.resume
    for turns in (2, 200):
        Talk(pair, QWEN)
        counts.append(rendered := [])
        with monkeypatch.context() as patch:
            patch.setattr(Dialect, "resume", lambda *given, note=rendered.append: note(1) or render(*given))
            answer = Message("assistant", "the", ids=tuple(letter_by_letter(pair, "the")))
            edit = pair.apply(pair.chat.add_messages, *[Message("user", "one"), answer] * turns)
        assert [end - start for start, end in edit.picked] == [3] * turns
    assert counts[0] == counts[1]


def test_a_rewind_takes_back_messages_that_were_added_at_once(pair):
    talk = Talk(pair, QWEN)
    turns = ("user", "one"), ("assistant", "the other"), ("user", "two"), ("assistant", "dogs")
    edit = pair.apply(pair.chat.add_messages, *(Message(*each) for each in turns))
    length = edit.contents[1].start + 1
    pair.conversation = pair.conversation.rewound(pair.tokens, length)
    del pair.tokens[length:], pair.picked[length:]
    talk.add("user", "four")
    assert talk.prompt() == talk.expected(said("user", "one"), said("assistant", "the"), said("user", "four"))


RENDERERS = [minijinja.render_str, lambda source, **values: jinja2.Template(source).render(values)]


@pytest.mark.parametrize("render", RENDERERS, ids=["minijinja", "jinja"])
@pytest.mark.parametrize(
    "source", [QWEN, XML, MISTRAL, GEMMA, HARMONY], ids=["JSON", "XML", "ids", "Gemma", "channels"]
)
def test_components_get_the_familys_own_calls_and_keep_reasoning(pair, source, render):
    template = appending_template(ChatTemplate(source, "<s>", "</s>"), "")
    arguments = {"a": 'x"\n{{', "b": [1.5, None, {"c": "d"}], "e": True}
    calls = [{"name": "tide", "arguments": arguments}, {"name": "dogs", "arguments": {}}][
        : 1 + (source != HARMONY)
    ]
    reasoning = "hm" * (source != GEMMA)
    ours = [said("user", "one"), said("assistant", "", reasoning_content=reasoning, tool_calls=calls)]
    text = "".join(render(template, messages=[each], begin_of_sequence=each is ours[0]) for each in ours)
    content = [{"type": "thinking", "thinking": "hm"}] if source == MISTRAL else ""
    answer = said("assistant", content, reasoning_content=reasoning, thinking=reasoning)
    answer["tool_calls"] = [{"id": "call00000", "function": call} for call in calls]
    assert text == pair.theirs.apply_chat_template([ours[0], answer], chat_template=source, tokenize=False)


@pytest.mark.parametrize("render", RENDERERS, ids=["minijinja", "jinja"])
@pytest.mark.parametrize(
    ("source", "written"),
    [(QWEN, f'"arguments": {ARGUMENTS}}}\n'), (XML, f"<parameter=arguments>\n{ARGUMENTS}\n</parameter>")],
    ids=["JSON", "XML"],
)
def test_a_component_may_give_arguments_as_json_text(source, written, render):
    answer = said("assistant", "", tool_calls=[TIDE | {"arguments": ARGUMENTS}] * 2)
    assert render(appending_template(ChatTemplate(source), ""), messages=[answer]).count(written) == 2


def test_components_keep_reasoning_that_the_template_has_no_place_for():
    template = appending_template(ChatTemplate(THINKING), "")
    text = minijinja.render_str(template, messages=[said("assistant", "Four.", reasoning_content="hm")])
    assert text == "<|assistant|><think>hm</think>Four.<|stop|>"
