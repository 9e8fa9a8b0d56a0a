"""Templates in the styles of five families, each on its kind of vocabulary, turn by turn."""

from typing import NamedTuple

import pytest
from tokenizers import AddedToken, normalizers

from engine.backend.native.weights import Weights
from engine.backend.text.chat import Chat, Conversation
from engine.backend.text.dialect import Message
from engine.backend.text.edits import ChatTokens
from engine.backend.text.pie_template import appending_template
from engine.backend.text.template import ChatTemplate
from engine.backend.text.tokenizer import Tokenizer
from engine.models.convert import convert
from tests import tiny_models
from tests.engine.api.pie.test_runtime import appended

FIRST_IS_SYSTEM = (
    "{% set brief = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
    "{% set turns = messages[1:] if brief else messages %}{{ bos_token }}"
)


class Style(NamedTuple):
    vocabulary: object
    special: list
    template: str


def unprefixed():
    tokenizer = tiny_models.sentencepiece()
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    return tokenizer


def reasoning():
    tokenizer = tiny_models.qwen()
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>")])
    return tokenizer


STYLES = {
    "ChatML": Style(
        tiny_models.qwen,
        ["<|im_start|>", "<|im_end|>"],
        "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt }}",
    ),
    "Llama 3": Style(
        tiny_models.byte_level,
        ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
        "{% macro head(role) %}<|start_header_id|>{{ role }}<|end_header_id|>{{ '\n\n' }}{% endmacro %}{{ bos_token }}"
        "{% for m in messages %}{{ head(m.role) }}{{ m.content | trim }}<|eot_id|>{% endfor %}"
        "{{ head('assistant') if add_generation_prompt }}",
    ),
    "Gemma": Style(
        unprefixed,
        ["<start_of_turn>", "<end_of_turn>"],
        FIRST_IS_SYSTEM + "{% for m in turns %}<start_of_turn>{{ 'user' if m.role == 'user' else 'model' }}\n"
        "{{ brief if loop.first }}{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
        "{{ '<start_of_turn>model\n' if add_generation_prompt }}",
    ),
    "Mistral": Style(  # the system's text moves to the last question
        tiny_models.sentencepiece,
        ["[INST]", "[/INST]"],
        FIRST_IS_SYSTEM
        + "{% for m in turns %}{% if m.role == 'user' %}[INST]{{ brief if loop.last }}{{ m.content }}[/INST]"
        "{% else %}{{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}",
    ),
    "Qwen3": Style(  # only the last answer keeps its reasoning
        reasoning,
        ["<|im_start|>", "<|im_end|>"],
        "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.content if loop.last else m.content.split('</think>')[-1].lstrip('\n') }}<|im_end|>\n{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt }}",
    ),
}
QUESTIONS = ["is the other fox here?", "né 中, 12345", "and then"]
ANSWERS = ["<think>\nthe fox\n</think>\n\nthere", "two of those", "no"]


@pytest.fixture(scope="module", params=STYLES)
def style(request, tmp_path_factory):
    style, folder = STYLES[request.param], tmp_path_factory.mktemp("style")
    vocabulary = style.vocabulary()
    vocabulary.add_special_tokens([AddedToken(text, normalized=False) for text in style.special])
    theirs = tiny_models.save(folder, vocabulary)
    theirs.chat_template = style.template
    convert(folder, folder / "model.gguf", "tiny", "F16", lambda *_: None)
    return Tokenizer(Weights(folder / "model.gguf", 0)), ChatTemplate(style.template, "<s>", "</s>"), theirs


@pytest.mark.parametrize("system", [[], [("system", "be short")]], ids=["plain", "with a system message"])
def test_every_prompt_has_the_tokens_of_transformers_and_keeps_their_common_start(style, system):
    ours, template, theirs = style
    chat, conversation, tokens, picked = Chat(ours, template), Conversation(), [], []
    messages = [{"role": role, "content": text} for role, text in system]

    def apply(step, *arguments):
        nonlocal conversation
        conversation, edit = step(conversation, ChatTokens(tokens, picked), *arguments)
        tokens[edit.keep :], picked[edit.keep :] = edit.added, [0] * len(edit.added)
        return edit.keep

    for role, text in system:
        apply(chat.add_messages, Message(role, text))
    for question, answer in zip(QUESTIONS, ANSWERS, strict=True):
        before = tokens[:]
        kept = min(apply(chat.add_messages, Message("user", question)), apply(chat.open_answer))
        messages.append({"role": "user", "content": question})
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert tokens == expected
        assert kept == next(
            (n for n, (a, b) in enumerate(zip(before, expected, strict=False)) if a != b), len(before)
        )
        drawn = chat.fill(tokens, answer)  # as if the model had generated it
        tokens.extend(drawn)
        picked.extend([1] * len(drawn))
        messages.append({"role": "assistant", "content": answer})


def test_pies_guests_get_the_same_text_by_appending(style):
    _, template, theirs = style
    turns = [("user", QUESTIONS[0]), ("assistant", ANSWERS[1]), ("user", QUESTIONS[1])]
    messages = [{"role": role, "content": text} for role, text in turns]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert appended(appending_template(template, "<s>"), turns) == expected
