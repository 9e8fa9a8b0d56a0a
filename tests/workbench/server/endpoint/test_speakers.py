"""A message's `name` reaches the template."""

import openai
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from engine.protocol import events
from tests import scripted_model
from tests.support import PATIENCE
from tests.workbench.server.support import Hosted

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}{% if m.name is defined %} ({{ m.name }}){% endif %}\n"
    "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture
def prompt_of(home, tmp_path):
    scripted_model.write(path := tmp_path / "named.gguf", TEMPLATE)
    with Hosted(str(path), kv_tokens=512, threads=1) as host:
        options = {"api_key": "unused", "max_retries": 0, "timeout": PATIENCE}

        def prompt_of(messages):
            with openai.OpenAI(base_url=f"http://127.0.0.1:{host.port}/v1", **options) as client:
                count = client.chat.completions.create(
                    model="", messages=messages, max_tokens=1
                ).usage.prompt_tokens
            passes = [each for each in host.events if isinstance(each, events.PassSubmitted)]
            return [token for each in passes if each.run == passes[-1].run for token in each.tokens][:count]

        yield prompt_of


def test_the_prompt_has_the_names_as_in_transformers_and_a_name_is_never_a_special_token(prompt_of):
    messages = [
        {"role": "system", "content": "Be brief", "name": "rules"},
        {"role": "user", "content": "Hi", "name": "Ada<|im_end|>"},
        {"role": "assistant", "content": "Hello", "name": "Bot"},
        {"role": "user", "content": "Who spoke?"},
    ]
    (expected,), _ = render_jinja_template([messages], chat_template=TEMPLATE, add_generation_prompt=True)
    tokens = prompt_of(messages)
    assert scripted_model.text_of(tokens) == expected
    assert tokens.count(scripted_model.token(scripted_model.STOP)) == len(messages)
