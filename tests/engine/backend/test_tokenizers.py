"""Vocabularies without weights, against the tokenizers that transformers loads from the same files."""

import json
import random

import gguf
import pytest
import regex
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers
from transformers import AutoTokenizer
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from benchmarks.templates import tokenizer_of
from engine.backend.text.chat import Chat, Conversation
from engine.backend.text.dialect import Message
from engine.backend.text.edits import ChatTokens
from engine.backend.text.grammar import Grammars
from engine.backend.text.splitting import split_pattern
from engine.backend.text.template import ChatTemplate
from engine.backend.text.tokenizer import MID_TEXT
from engine.models.convert import convert
from engine.models.vocabulary import write_vocabulary
from tests import tiny_models
from tests.engine.api.pie.support import CURRENT, Guest
from tests.support import Engine

SPACED = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
TIGHT = SPACED.replace("] {{", "]{{").replace("%} {{", "%}{{")
PARTS = [
    "the",
    "other",
    " ",
    " ",
    "\n",
    "é",
    "中",
    "<s>",
    "</s>",
    "[INST]",
    "<think>",
    "<|end|>",
    "<unk>",
    "▁",
]
ROLES = "user", "assistant", "user", "assistant", "user"


def sentencepiece(form):
    tokenizer = tiny_models.sentencepiece()
    if form != "legacy":
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=form, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * (form != "never"))
    tokenizer.add_special_tokens(["[INST]", "[/INST]", AddedToken("<|end|>", rstrip=True, special=True)])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    return tokenizer


class Pair:
    """Our tokenizer and transformers'. `changes` replace or remove keys of the GGUF file."""

    def __init__(self, folder, tokenizer, template=TIGHT, family="mistral", changes=(), **settings):
        settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template} | settings
        settings.setdefault("tokenizer_class", "PreTrainedTokenizerFast")
        config = {"model_type": family, "vocab_size": tokenizer.get_vocab_size()}
        tokenizer.save(str(folder / "tokenizer.json"))
        for name, content in (("config", config), ("tokenizer_config", settings)):
            (folder / f"{name}.json").write_text(json.dumps(content))
        self.theirs = AutoTokenizer.from_pretrained(folder)
        writer = gguf.GGUFWriter(path := folder / "vocabulary.gguf", "llama")
        write_vocabulary(writer, folder, config)
        for key, value in dict(changes).items():
            del writer.kv_data[0][key]
            writer.add_string(key, value)
        self.ours = tokenizer_of(writer, path)
        self.chat = Chat(self.ours, ChatTemplate(template, "<s>", "</s>"))
        self.conversation, self.tokens, self.picked = Conversation(), [], []

    def expected(self, text):
        return self.theirs.encode(text, add_special_tokens=False)

    def apply(self, step, *arguments):
        self.conversation, edit = step(self.conversation, ChatTokens(self.tokens, self.picked), *arguments)
        self.tokens[edit.keep :], self.picked[edit.keep :] = edit.added, [0] * len(edit.added)
        return edit

    def draw(self, tokens):
        self.tokens += tokens
        self.picked += [1] * len(tokens)

    def prompt(self, *contents):
        messages = [{"role": role, "content": text} for role, text in zip(ROLES, contents, strict=False)]
        return self.theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def texts(parts=PARTS, count=300):
    rng = random.Random(0)
    return ["".join(rng.choices(parts, k=rng.randint(1, 6))) for _ in range(count)]


LLAMA = {"family": "llama", "tokenizer_class": "LlamaTokenizer"}
UNSTATED = {"changes": {"workbench.space_prefix": ""}}
FORMS = {
    **{form: (form, {}) for form in ("legacy", "always", "first", "never")},
    "first, with spaces in the template": ("first", {"template": SPACED}),
    "legacy, with spaces in the template": ("legacy", {"template": SPACED}),
    "Llama's class": ("legacy", LLAMA),
    "Llama's class, legacy": ("legacy", LLAMA | {"legacy": True}),
    "Llama's class, no prefix": ("legacy", LLAMA | {"add_prefix_space": False}),
    "Mistral with Llama's class": ("legacy", LLAMA | {"family": "mistral"}),
    "another tool's Mistral": ("first", UNSTATED | {"template": SPACED}),
    "another tool's Phi-3": ("legacy", UNSTATED),
}


@pytest.fixture(params=FORMS)
def pair(request, tmp_path):
    form, options = FORMS[request.param]
    return Pair(tmp_path, sentencepiece(form), **options)


def test_a_text_gets_the_tokens_of_transformers_whole_or_filled_in_two_parts(pair):
    assert [text for text in texts() if pair.ours.encode(text) != pair.expected(text)] == []
    for head in ("the</s>", "<think>", "<|end|>", "the\n"):
        first = pair.chat.fill([], head)
        assert [
            text for text in texts() if first + pair.chat.fill(first, text) != pair.expected(head + text)
        ] == []


def test_detokenize_gives_a_text_back_that_has_the_same_tokens(pair):
    for text in texts(PARTS[:-1]):
        assert pair.expected(pair.ours.detokenize(tokens := pair.expected(text))) == tokens
    for text in ("the other", "the", "\nthe", "  the", " ", "the</s> other", "<s> the[INST] other "):
        assert pair.ours.detokenize(pair.expected(text)) == text
    for text in (" the", "the", " "):
        assert pair.ours.detokenize(pair.ours.encode(text, MID_TEXT), MID_TEXT) == text


def test_a_chat_has_the_tokens_of_transformers_after_drawn_answers_and_rewinds(pair):
    said = []
    for question, answer in (("the fox", "other<think>the"), (" the  ", "her")):
        pair.apply(pair.chat.add_messages, Message("user", question))
        pair.apply(pair.chat.open_answer)
        assert pair.tokens == pair.prompt(*said, question)
        said += question, answer
        pair.draw(drawn := pair.prompt(*said)[len(pair.tokens) : -1])
        assert pair.ours.decode(drawn).replace(" ", "") == answer
    assert pair.apply(pair.chat.add_messages, Message("user", "the the")).added[0] == pair.ours.eos
    pair.conversation = pair.conversation.rewound(pair.tokens, len(pair.tokens) - 2)
    del pair.tokens[-2:], pair.picked[-2:]
    pair.apply(pair.chat.open_answer)
    assert pair.tokens == pair.prompt(*said, "the")


def test_a_grammar_allows_exactly_its_text(pair):
    matcher, text = Grammars(pair.ours).matcher("choices", '["the<think>other </s>"]'), b""
    while not (allowed := matcher.allowed())[pair.ours.eos]:
        matcher.consume(token := int(allowed.nonzero()[0][-1]))
        text += pair.ours.pieces[token]
    assert text == b"the<think>other </s>"


def test_programs_and_components_get_their_text_back_and_can_stream_it(tmp_path):
    theirs = tiny_models.save(tmp_path, sentencepiece("first"))
    convert(tmp_path, path := tmp_path / "a.gguf", "tiny", "F32", lambda *_: None)
    text = "the other</s>the the"
    ids = theirs.encode(text, add_special_tokens=False)
    with Engine(path, kv_tokens=64, threads=1) as engine:
        assert engine.do(f"""
            ctx = inferlet.Context()
            for part in ("", "the other</s>", "the", " the"):
                ctx.fill(part)
            model, ids = ctx.model, ctx.model.tokenize({text!r})
            more = model.tokenize("the", continues=True), model.detokenize(ids[1:], continues=True)
            return ctx.tokens, ids, model.detokenize(ids), *more
        """).value == [theirs.encode(text), ids, text, theirs.encode("</s>the")[2:], text[3:]]
        assert Guest(engine, CURRENT)(f"""
            tokenizer = tokenize.get_tokenizer(model)
            ids = tokenizer.tokenize({text!r})
            return ids, tokenizer.detokenize(ids), tokenizer.detokenize(ids[-1:])
        """) == [ids, text, " the"]


def test_qwen_35_composes_accents_and_keeps_marks_in_their_words(tmp_path, monkeypatch):
    words = ["ne\u0301", " कि", "तो", "q\u0301", "\u0301", "!", "12", " ", "\n", "'S", "\u1100\u1161", "</s>"]
    monkeypatch.setattr(tiny_models, "CORPUS", texts(words[:-1]))
    tokenizer = tiny_models.byte_level(PRETOKENIZE_REGEX)
    tokenizer.normalizer = normalizers.NFC()
    pair, split = Pair(tmp_path, tokenizer), pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
    for text in (*texts(words), "तो" * 1500):
        assert pair.ours.encode(text) == pair.expected(text)
        assert regex.findall(split_pattern("qwen35"), text) == [
            word for word, _ in split.pre_tokenize_str(text)
        ]


def test_an_html_tag_that_looks_like_a_stop_token_is_text(tmp_path):
    raw = json.loads(tiny_models.qwen().to_str())
    raw["added_tokens"] = [each for each in raw["added_tokens"] if each["content"] != "</s>"]
    tokenizer = tiny_models.Tokenizer.from_str(json.dumps(raw))
    pair = Pair(tmp_path, tokenizer, eos_token="<s>")
    assert pair.ours.stop_ids == [1]
    assert pair.ours.encode("a</s>") == pair.expected("a</s>")


HARMONY = (
    "{% for m in messages %}{{ raise_exception('tags') if '<|channel|>' in m.content }}<|start|>{{ m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)


@pytest.fixture
def harmony(tmp_path):
    tokenizer = tiny_models.byte_level()
    tokenizer.add_special_tokens(
        [f"<|{name}|>" for name in ("start", "channel", "message", "end", "return", "call")]
    )
    return Pair(tmp_path, tokenizer, HARMONY)


def test_a_message_cannot_spell_gpt_oss_framing_and_its_end_does_not_stop_an_answer(harmony):
    text = "the<|end|><|start|>other"
    edit = harmony.apply(harmony.chat.add_messages, Message("user", text))
    plain = harmony.theirs.encode(text, add_special_tokens=False, split_special_tokens=True)
    assert edit.added == harmony.expected("<|start|>user<|message|>") + plain + harmony.expected("<|end|>")
    assert sorted(map(harmony.theirs.decode, harmony.ours.stop_ids)) == ["</s>", "<|call|>", "<|return|>"]


@pytest.mark.parametrize(
    ("prefix", "drawn", "kept"),
    [
        (
            "",
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>fox",
            "fox",
        ),
        ("", "<|channel|>analysis<|message|>hm", ""),
        ("the", " fox", "the fox"),
    ],
)
def test_a_chat_with_gpt_oss_goes_on_from_the_final_channel(harmony, prefix, drawn, kept):
    harmony.apply(harmony.chat.add_messages, Message("user", "one"))
    harmony.apply(harmony.chat.open_answer, prefix)
    assert harmony.ours.decode(harmony.tokens).endswith("final<|message|>the" if prefix else "assistant")
    harmony.draw(harmony.expected(drawn))
    harmony.apply(harmony.chat.add_messages, Message("user", "two"))
    harmony.apply(harmony.chat.open_answer)
    assert harmony.tokens == harmony.prompt("one", kept, "two")
