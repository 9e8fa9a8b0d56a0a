"""/v1/completions, and the routes for models and the tokenizer."""

import itertools

import openai
import pytest
import torch

from tests.scripted_model import CONTEXT, STOP, token

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The package says so of /v1/completions.

TEXT = "The capital of France is Paris, naïvely 🙂"


def joined(chunks):
    """Returns the choices of a stream as those of a whole response."""
    choices = {}
    for chunk in chunks:
        for part in chunk.choices:
            if (choice := choices.setdefault(part.index, part)) is not part:
                assert choice.finish_reason is None
                choice.text, choice.finish_reason = choice.text + part.text, part.finish_reason
                for name, values in part.logprobs or ():
                    getattr(choice.logprobs, name).extend(values)
    return [choices[index] for index in sorted(choices)]


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def complete(request, client):
    def ask(prompt, model="scripted", **options):
        response = client.completions.create(model=model, prompt=prompt, stream=request.param, **options)
        return joined(response) if request.param else response.choices

    return ask


@pytest.mark.parametrize(
    ("prompt", "options", "texts"),
    [
        ("X", {}, ["YZ"]),
        ("X", {"echo": True, "stop": "Z"}, ["XY"]),
        ([token("X")], {"echo": True, "max_tokens": 1}, ["XY"]),
        (["X", "Y"], {"n": 2, "best_of": 2}, ["YZ", "YZ", "Z", "Z"]),
        ([[token("X")], [token("Y")]] * 20, {}, ["YZ", "Z"] * 20),
        ("\n", {"max_tokens": 3}, ["<think>\nab"]),
    ],
)
def test_prompts_are_continued_as_they_are(complete, prompt, options, texts):
    choices = complete(prompt, **options)
    assert [(choice.index, choice.text) for choice in choices] == list(enumerate(texts))
    assert {choice.finish_reason for choice in choices} == {"length" if "max_tokens" in options else "stop"}


def test_usage_counts_each_prompt_once(client):
    usage = client.completions.create(model="scripted", prompt=["aX", "abY"], n=2).usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (5, 6, 11)


@pytest.mark.parametrize("more", [0, 1])
def test_a_prompts_scores_are_those_of_transformers(complete, reference, more):
    """lm-eval sends ids with these settings, and sums all the values of a continuation but the last."""
    ids = reference.encode(TEXT)
    expected = torch.tensor(reference.logits(ids)).log_softmax(-1)
    scored = [*ids, *[int(expected[-1].argmax())] * more]
    for choice in complete([ids, TEXT], "smol", echo=True, logprobs=1, max_tokens=more, temperature=0):
        found = choice.logprobs
        assert choice.text == reference.tokenizer.decode(scored)
        assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
        values = [float(row[each]) for row, each in zip(expected, scored[1:], strict=False)]
        assert found.token_logprobs[1:] == pytest.approx(values, abs=2e-3)
        greedy = [int(row.argmax()) == each for row, each in zip(expected, scored[1:], strict=False)]
        pairs = zip(found.token_logprobs[1:], found.top_logprobs[1:], strict=True)
        assert [value == max(top.values()) for value, top in pairs] == greedy
        assert found.text_offset[:7] == [0, *itertools.accumulate(map(len, found.tokens[:6]))]
        assert found.text_offset[len(ids) :] == [len(TEXT)] * more


def test_a_stop_token_after_an_echo_has_its_entry(complete):
    (choice,) = complete("YZ", echo=True, logprobs=1, max_tokens=1)
    assert (choice.text, choice.logprobs.tokens) == ("YZ", ["Y", "Z", STOP])


def test_the_tokens_of_one_character_share_its_offset(complete):
    (choice,) = complete("ab", logprobs=0, max_tokens=4, logit_bias={token(b"\xe2"): 50})
    assert (choice.text, choice.logprobs.text_offset) == ("€c", [0, 0, 0, 1])
    assert choice.logprobs.tokens == ["bytes:\\xe2", "bytes:\\x82", "bytes:\\xac", "c"]


@pytest.mark.parametrize(
    ("field", "prompt", "options"),
    [
        ("prompt", [], {}),
        ("prompt", [10**6], {}),
        ("prompt", ["X"] * 1025, {"n": 2}),
        ("prompt", "X" * (CONTEXT + 1), {}),
        ("prompt[1]", [1, "X"], {}),
        ("prompt[0][0]", [[-1]], {}),
        ("suffix", "X", {"suffix": "Z"}),
        ("best_of", "X", {"best_of": 2}),
        ("logprobs", "X", {"logprobs": 33}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_request_gets_a_400_that_names_the_field(complete, field, prompt, options):
    with pytest.raises(openai.BadRequestError) as caught:
        complete(prompt, **options)
    assert caught.value.param == field


def test_both_packages_list_the_models_with_their_context(client, claude):
    # The pool of 4,096 tokens is smaller than SmolLM2's context.
    assert [(each.id, each.context_length) for each in client.models.list()] == [
        ("scripted", CONTEXT),
        ("smol", 4096 - 16),
    ]
    assert [(each.id, each.type) for each in claude.models.list()] == [
        ("scripted", "model"),
        ("smol", "model"),
    ]
    assert client.models.retrieve("smol").id == claude.models.retrieve("smol").display_name == "smol"
    assert claude.models.retrieve("scripted").max_input_tokens == CONTEXT


def test_an_unknown_name_gets_a_404_with_the_list(client, complete):
    for ask in (lambda: complete("X", "gpt-4"), lambda: client.models.retrieve("openai/gpt-4")):
        with pytest.raises(openai.NotFoundError, match="The models are: scripted, smol") as caught:
            ask()
        assert caught.value.code == "model_not_found"


def test_the_tokenizer_is_that_of_transformers(client, root, reference):
    def post(path, **body):
        return client.post(f"{root}/{path}", cast_to=object, body=body)

    text, names = f"{TEXT}<|im_end|>", ("bos_token", "eos_token", "pad_token", "chat_template")
    assert post("tokenize", model="smol", prompt=text)["tokens"] == (ids := reference.encode(text))
    assert post("detokenize", model="smol", tokens=ids) == {"prompt": text}
    info = client.get(f"{root}/tokenizer_info", cast_to=object, options={"params": {"model": "smol"}})
    assert info == {name: getattr(reference.tokenizer, name) for name in names}
    with pytest.raises(openai.BadRequestError, match="not in the vocabulary"):
        post("detokenize", model="smol", tokens=[10**6])
    with pytest.raises(openai.BadRequestError, match="several are loaded: scripted, smol"):
        post("tokenize", prompt=text)


def test_the_server_is_healthy_and_gives_no_embeddings(root, client):
    assert client.get(f"{root}/health", cast_to=object) == {"status": "ok"}
    with pytest.raises(openai.BadRequestError, match="no embeddings"):
        client.embeddings.create(model="smol", input="Hello")
