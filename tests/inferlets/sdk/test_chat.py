"""The tokenizer and chat templates against Hugging Face's."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.backend.native.weights import Weights
from engine.backend.text.chat import Chat, Conversation
from engine.backend.text.dialect import Message
from engine.backend.text.edits import ChatTokens
from engine.backend.text.template import ChatError, ChatTemplate
from engine.backend.text.tokenizer import Tokenizer

TURNS = [
    ("system", "Be brief."),
    ("user", "Wie geht's? 你好"),
    ("assistant", " Gut, danke. "),
    ("user", "\n{{ 1 + 1 }} <b>or</b> 2?"),
    ("assistant", "<think>hm</think>2"),
    ("user", "Bye"),
]
TEMPLATES = {
    "no special tokens": "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}",
    "rewrites earlier turns": "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    "ends differently each time": "{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}"
    "{{ '<|im_start|>' if add_generation_prompt else '<|im_end|>' }}",
    "extensions": "{{ strftime_now('%Y')[:2] }}{% for m in messages %}{% if loop.index > 9 %}{% break %}{% endif %}"
    "{% generation %}{{ m | tojson }}{% endgeneration %}{% endfor %}",
}


@pytest.fixture(scope="module")
def tokenizer(quantized_gguf):
    return Tokenizer(Weights(quantized_gguf))


def converse(chat, turns, tokens=()):
    conversation, tokens = Conversation(), list(tokens)
    for role, content in turns:
        conversation, edit = chat.add_messages(
            conversation, ChatTokens(tokens, bytes(len(tokens))), Message(role, content)
        )
        tokens[edit.keep :] = edit.added
    return tokens


@pytest.mark.parametrize(
    "text",
    [
        "Hello, мир! 你好，世界。 مرحبا שלום नमस्ते 거북이🏋️‍♂️ naïve Ελλάδα ไทย",
        "It's 12345.678 km, they'll say;\n\n\tdef f(x):  return x ** 2   \r\n",
        "<|im_start|>user\nHi<|im_end|>\n",
        " leading and trailing ",
        "",
    ],
)
def test_token_ids_equal_the_hugging_face_tokenizers(tokenizer, reference, text):
    assert tokenizer.encode(text) == reference.encode(text)
    assert tokenizer.decode(reference.encode(text)) == text


@given(st.text("ab 's1٣\n\t.é中😀<|>", max_size=30))
def test_any_text_tokenizes_as_tokenizer_json_says(tokenizer, tokenizer_json, text):
    assert tokenizer.encode(text) == tokenizer_json.encode(text).ids


@pytest.fixture(scope="module")
def tokenizer_json(reference):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    return Tokenizer.from_file(hf_hub_download(reference.name, "tokenizer.json"))


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_a_message_at_a_time_gives_the_tokens_of_the_whole_conversation(tokenizer, reference, template):
    chat = Chat(tokenizer, ChatTemplate(template))
    for count in range(1, len(TURNS) + 1):
        messages = [{"role": role, "content": content} for role, content in TURNS[:count]]
        expected = reference.tokenizer.apply_chat_template(
            messages, chat_template=template, return_dict=False
        )
        assert converse(chat, TURNS[:count]) == expected


@pytest.mark.parametrize(("writes", "wants", "count"), [(True, True, 1), (False, True, 1), (False, False, 0)])
def test_a_context_starts_with_exactly_the_bos_that_it_should(tokenizer, monkeypatch, writes, wants, count):
    monkeypatch.setattr(tokenizer, "leading_bos", tokenizer.bos if wants else None)
    source = "{{ bos_token }}" * writes + "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    chat = Chat(tokenizer, ChatTemplate(source, "<|im_start|>"))
    for tokens in (converse(chat, TURNS), converse(chat, TURNS, chat.fill([], "Raw text first."))):
        assert tokens.count(tokenizer.bos) == tokens[:1].count(tokenizer.bos) == count


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (None, "has no chat template"),
        ("{% for %}", "is broken"),
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
    ],
)
def test_without_a_working_template_chat_says_why_and_raw_text_works(tokenizer, reference, template, reason):
    chat = Chat(tokenizer, ChatTemplate(template))
    with pytest.raises(ChatError, match=reason):
        converse(chat, TURNS)
    assert chat.fill([], "Hello") == reference.encode("Hello")
