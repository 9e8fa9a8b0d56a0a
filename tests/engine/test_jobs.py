"""The examples that reach into the model, against implementations on transformers alone."""

import math

import numpy as np
import pytest
import torch
from transformers import DynamicCache

from engine.protocol import events
from engine.protocol.commands import LoadModel
from engine.protocol.values import ModelOptions
from tests.engine.debug.support import Live
from tests.inferlets.sdk.test_inside import converted
from tests.inferlets.test_gallery import constant, run
from tests.support import Engine


def appended(result):
    """To its first context."""
    first = result.of(events.ContextOpened)[0].context
    return [
        each.tokens[0]
        for each in result.of(events.TokensAdded)
        if (each.context, each.origin) == (first, "appended")
    ]


def decode(prompt, count, choose):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(choose(tokens)))
    return tokens[len(prompt) :]


def contrast(expert, scores):
    """The best of the tokens that are plausible to the expert."""
    return np.where(expert >= expert.max() + math.log(0.1), scores, -np.inf).argmax()


def test_guidance_equals_that_of_transformers_and_a_branch_can_force_its_draw(engine, reference):
    asked, plain = (
        reference.chat(("user", constant("guidance", name)), prompt=True) for name in ("prompt", "neutral")
    )
    options = {"max_new_tokens": 8, "do_sample": False}
    expected = reference.model.generate(
        torch.tensor([asked]), guidance_scale=2.5, negative_prompt_ids=torch.tensor([plain]), **options
    )[0, len(asked) :].tolist()
    result = run(engine, "guidance", "--scale", 2.5, "--temperature", 0, "--max-tokens", 8)
    assert appended(result) == expected != reference.greedy(asked, 8)
    assert np.median(list(map(len, engine.batches(result)))) == 2

    third = result.of(events.LogitsCombined)[2]
    branch = Live.branch(engine, third.run, third.moment)
    assert branch.halt.candidate.choice.token == expected[2]
    assert appended(branch.finish(force=1000))[:3] == [*expected[:2], 1000]


@pytest.mark.slow
def test_contrastive_decoding_against_a_short_window(engine, reference):
    prompt = reference.encode(constant("contrastive", "prompt"))

    def choose(tokens):
        # A token keeps its KV from before the next hide. The last one runs once more, under that hide.
        count = len(tokens)
        visible = np.tri(count + 1, dtype=bool)
        for row in range(len(prompt), count + 1):
            visible[row, : row - 2] = False
        visible[count, count - 1] = False
        expert = reference.logits(tokens)[-1]
        amateur = reference.logits([*tokens, tokens[-1]], [*range(count), count - 1], visible)[-1]
        return contrast(expert, 1.5 * expert - 0.5 * amateur)

    expected = decode(prompt, 6, choose)
    assert appended(run(engine, "contrastive", "--max-tokens", 6)) == expected != reference.greedy(prompt, 6)


def test_contrastive_decoding_against_a_second_model(tmp_path_factory):
    models = [
        converted(tmp_path_factory.mktemp("pair"), "llama", num_hidden_layers=count) for count in (3, 1)
    ]
    (_, expert), (_, amateur) = models

    def choose(tokens):
        strong = expert.logits(tokens)[-1]
        return contrast(strong, 1.5 * strong - 0.5 * amateur.logits(tokens)[-1])

    with Engine() as engine:
        for name, (path, _) in zip(("expert", "amateur"), models, strict=True):
            engine.ask(LoadModel(path, ModelOptions(256, "f32", 1), name))
        result = run(engine, "contrastive", "--prompt", "the fox", "--max-tokens", 12)
    assert appended(result) == decode(expert.encode("the fox"), 12, choose)


@pytest.mark.slow
def test_steering_by_the_difference_of_means(engine, reference):
    states = [
        [reference.layer_outputs(reference.encode(text))[15, -1] for text in pair]
        for pair in constant("steering", "PAIRS")
    ]
    good, bad = np.mean(states, 0)
    prompt, expected = reference.encode(constant("steering", "prompt")), []
    for scale in (-1, 1):
        with reference.steered({15: scale * (good - bad)}, slice(len(prompt) - 1, None)):
            tokens = decode(prompt, 5, lambda tokens: reference.logits(tokens)[-1].argmax())
        expected.append(reference.tokenizer.decode(tokens))
    result = run(engine, "steering", "--scales", "-1,1", "--max-tokens", 5)
    assert result.value == expected
    assert expected[0] != expected[1]


@pytest.mark.slow
def test_dola(engine, reference):
    prompt, picked = reference.encode(constant("dola", "prompt")), set()

    def choose(tokens):
        *early, final = torch.tensor(reference.lens(tokens)).double()
        candidates = torch.stack(early[::4])
        middle = ((candidates.exp() + final.exp()) / 2).log()
        distances = (final.exp() * (final - middle) + candidates.exp() * (candidates - middle)).sum(1)
        picked.add(4 * int(distances.argmax()))
        return contrast(final.numpy(), (final - candidates[distances.argmax()]).numpy())

    result = run(engine, "dola", "--max-tokens", 8)
    assert appended(result) == decode(prompt, 8, choose)
    assert {each.operands[1].layer for each in result.of(events.LogitsCombined)} == picked


@torch.no_grad()
def evicting_perplexity(model, tokens, budget):
    """It takes entries out of transformers' own cache."""
    cache, scores, loss = DynamicCache(), torch.zeros(0), 0.0
    for position, token in enumerate(tokens[:-1]):
        inputs = {"input_ids": torch.tensor([[token]]), "position_ids": torch.tensor([[position]])}
        output = model(**inputs, past_key_values=cache, use_cache=True, output_attentions=True)
        loss -= output.logits[0, 0].log_softmax(0)[tokens[position + 1]].item()
        scores = torch.cat([scores, torch.zeros(1)]) + torch.cat(output.attentions).mean((0, 1, 2))
        if len(scores) > budget:
            kept = torch.arange(len(scores)) != scores[: len(scores) - budget // 2].argmin()
            scores = scores[kept]
            for layer in cache.layers:
                layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
    return math.exp(loss / (len(tokens) - 1))


@pytest.mark.slow
def test_heavy_hitter_eviction_and_the_pages_that_it_holds(engine, reference):
    tokens = reference.encode(constant("heavy_hitters", "TEXT"))[:40]
    result = run(engine, "heavy_hitters", "--budgets", 6, 14, "--max-tokens", 40)
    expected = [evicting_perplexity(reference.model, tokens, budget) for budget in (6, 14)]
    assert result.value == pytest.approx(expected, rel=1e-3)
    assert max(each.used for each in result.of(events.PagesChanged)) == 2
    assert len(result.of(events.PassSubmitted)) == 2 * 39
