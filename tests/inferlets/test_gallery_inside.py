"""The examples that read and patch activations, against transformers and NumPy."""

import itertools

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from engine.protocol import events
from engine.protocol.commands import Launch
from engine.protocol.values import Supplies
from tests.engine.test_jobs import decode
from tests.inferlets.autoencoders import FEATURES, handed, random_tensors
from tests.inferlets.sdk.hooked import activations, logprobs
from tests.inferlets.test_gallery import computed, constant, replayed, run, widest_batch
from tests.reference import Reference
from tests.support import Engine
from workbench.client.programs import examples, read_program

HOOK = "--hook-name=blocks.15.hook_resid_post"
WORDS = {
    "animal": ["cat", "dog", "horse", "sheep"],
    "city": ["Paris", "Rome", "Berlin", "Tokyo"],
    "colour": ["red", "blue", "green", "yellow"],
}


def rows(result):
    return [event.row for event in result.of(events.Logged)]


def with_file(engine, name, flag, path, *arguments):
    arguments, supplies = [flag, *map(str, (path, *arguments))], Supplies(files=handed(engine, path))
    return engine.finish(engine.ask(Launch(read_program(examples()[name]), arguments, 1, supplies=supplies)))


def effects(result):
    return {(row["layer"], row["head"]): row["effect"] for row in rows(result)}


def hooked_effects(reference, heads):
    clean, corrupt, answer, rival = (
        constant("activation_patching", name) for name in ("clean", "corrupt", "answer", "rival")
    )
    clean, corrupt, names = map(reference.encode, (clean, corrupt, f" {rival} {answer}"))

    def difference(tokens, *patches):
        return np.diff(logprobs(reference, tokens, *patches)[-1, names]).item()

    z, high, low = activations(reference, clean)["z"], difference(clean), difference(corrupt)
    return {
        (layer, head): (difference(corrupt, ("z", layer, (-1, head), z[layer, -1, head])) - low)
        / (high - low)
        for layer, head in heads
    }


def test_patching_gives_every_head_its_effect_for_one_token_each(engine, reference):
    result = run(engine, "activation_patching")
    found = effects(result)
    assert sorted(found) == list(itertools.product(range(30), range(9)))
    ranked = sorted(found, key=found.get, reverse=True)
    expected = hooked_effects(reference, [*ranked[:3], ranked[-1], (0, 0), (29, 8)])
    assert {head: found[head] for head in expected} == pytest.approx(expected, abs=2e-3)
    assert result.value == {f"{layer}.{head}": found[layer, head] for layer, head in ranked[:5]}
    assert expected[ranked[0]] > 0.1
    assert computed(result) < len(found) + 40
    assert widest_batch(engine, result) > 8


@pytest.mark.slow
def test_patching_finds_the_name_movers_of_gpt2():
    with Engine("openai-community/gpt2:F32", kv_type="f32", kv_tokens=2048) as engine:
        result = run(engine, "activation_patching")
    expected = hooked_effects(Reference("openai-community/gpt2"), itertools.product(range(12), repeat=2))
    assert effects(result) == pytest.approx(expected, abs=2e-3)
    assert set(list(result.value)[:3]) == {"9.9", "9.6", "10.0"}


@pytest.mark.parametrize("arguments", [["--answer=Tom", "--rival=Tom"], ["--clean=To", "--corrupt=To"]])
def test_patching_refuses_what_it_cannot_tell_apart(engine, arguments):
    result = engine.run(read_program(examples()["activation_patching"]), *arguments)
    assert "must differ" in result.failure.message


def assert_probes_equal_those_of_torch(result, reference, texts, labels, held):
    """The gradients here come from autograd."""
    states = [reference.layer_outputs(reference.encode(text))[:, -1] for text in texts]
    x, y, held = torch.tensor(np.stack(states, 1)).double(), torch.tensor(labels), torch.tensor(held)
    assert [row["layer"] for row in rows(result)] == list(range(len(x)))
    for row, own in zip(rows(result)[::14], x[::14], strict=True):
        scaled = (own - own[~held].mean(0)) / own[~held].std(0, correction=0) / own.shape[1] ** 0.5
        probe = torch.nn.Linear(own.shape[1], max(labels) + 1, dtype=torch.double)
        for each in probe.parameters():
            torch.nn.init.zeros_(each)
        optimizer = torch.optim.SGD(probe.parameters(), lr=2)
        for _ in range(constant("linear_probe", "steps")):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(probe(scaled[~held]), y[~held]).backward()
            optimizer.step()
        logits = probe(scaled).detach()
        right = (logits.argmax(1) == y).double()
        loss = torch.nn.functional.cross_entropy(logits[held], y[held])
        expected = [right[~held].mean().item(), right[held].mean().item(), loss.item()]
        assert [row["train"], row["held_out"], row["loss"]] == pytest.approx(expected, abs=2e-3)


def test_a_probe_learns_the_labels_of_a_file(engine, reference, tmp_path):
    table = [(f"I like {WORDS[label][index]}", label) for index in range(4) for label in WORDS]
    (path := tmp_path / "words.csv").write_text("\n".join(map(",".join, [("text", "label"), *table])))
    result = with_file(engine, "linear_probe", "--texts", path)
    assert result.value == [row["held_out"] for row in rows(result)]
    assert max(result.value) == 1
    texts, held = [text for text, _ in table], [False] * 9 + [True] * 3
    assert_probes_equal_those_of_torch(replayed(engine, result), reference, texts, [0, 1, 2] * 4, held)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("text,kind\na,b", "needs the columns text and label"),
        ("text,label" + "\na,b" * 8, "two labels or more"),
        ("text,label" + "\na,b" * 8 + "\nc,d" * 3, "four texts each"),
    ],
    ids=["columns", "labels", "texts"],
)
def test_a_probe_says_what_a_file_lacks(engine, tmp_path, table, message):
    (path := tmp_path / "table.csv").write_text(table)
    assert message in with_file(engine, "linear_probe", "--texts", path).failure.message


@torch.no_grad()
def test_soft_thoughts_equal_blended_embeddings_in_transformers(engine, reference):
    model, table = reference.model, reference.model.get_input_embeddings().weight
    inputs, expected = table[reference.chat(("user", constant("soft_thinking", "prompt")), prompt=True)], []
    for step in range(5):
        logits, ids = model(inputs_embeds=inputs[None]).logits[0, -1].topk(10)
        weights = (logits / 0.6).softmax(-1)
        inputs = torch.cat([inputs, (weights @ table[ids])[None]])
        likeliest, weight = reference.tokenizer.decode(ids[:1]), pytest.approx(weights[0].item(), abs=2e-3)
        expected.append({"step": step, "likeliest": likeliest, "weight": weight})
    inputs = torch.cat([inputs, table[reference.encode("\nSo the answer is")]])
    answer = model.generate(inputs_embeds=inputs[None], max_new_tokens=3, do_sample=False)[0]
    result = run(engine, "soft_thinking", "--thoughts", 5, "--max-tokens", 3)
    assert rows(result) == expected
    assert min(row["weight"] for row in rows(result)) < 0.7
    assert result.text == reference.tokenizer.decode(answer, skip_special_tokens=True)


def test_soft_thinking_refuses_a_temperature_of_zero(engine):
    result = engine.run(read_program(examples()["soft_thinking"]), "--temperature=0")
    assert "temperature must be above 0" in result.failure.message


@pytest.fixture(scope="module")
def states(reference):
    """They are those of the prompt and of the concept, after layer 15."""
    texts = (constant("sae_steering", name) for name in ("prompt", "concept"))
    return np.array([reference.layer_outputs(reference.encode(text))[15, -1] for text in texts])


def steer(engine, folder, tensors, *arguments):
    save_file(tensors, path := folder / "sae_weights.safetensors")
    return with_file(engine, "sae_steering", "--sae", path, *arguments)


def test_a_feature_steers_as_its_decoder_row_does_in_transformers(engine, reference, states, tmp_path):
    decoder, prompt = random_tensors(576)["W_dec"], reference.encode(constant("sae_steering", "prompt"))
    vector, expected = decoder[7] * np.linalg.norm(states[0]) / np.linalg.norm(decoder[7]), []
    for scale in (0, 1):
        with reference.steered({15: scale * vector}, slice(len(prompt) - 1, None)):
            tokens = decode(prompt, 4, lambda tokens: reference.logits(tokens)[-1].argmax())
        expected.append(reference.tokenizer.decode(tokens))
    arguments = "--hook-name=blocks.16.hook_resid_pre", "--feature=7", "--scales=0,1", "--max-tokens=4"
    result = steer(engine, tmp_path, {"W_dec": decoder}, *arguments)
    assert result.value == expected
    assert expected[0] != expected[1]
    replayed(engine, result)


def test_the_concept_picks_the_feature_as_each_kind_of_encoder_does(engine, states, tmp_path):
    tensors, picked = random_tensors(576), []
    tensors["b_dec"] *= 20
    for shifted, centred, jumps in (True, True, False), (False, False, False), (False, False, True):
        inputs = states - centred * states.mean(1, keepdims=True)
        values = (inputs - shifted * tensors["b_dec"]) @ tensors["W_enc"] + tensors["b_enc"]
        threshold = np.zeros(FEATURES, np.float32)
        if jumps:  # It shuts the feature that won without it.
            threshold[picked[-1]] = 1e6
            tensors["threshold"] = threshold
        before, after = np.where(values > threshold, values, 0)
        picked.append(best := int((after - before).argmax()))
        flags = f"--apply-b-dec-to-input={shifted} --center-writing-weights={centred}".lower().split()
        result = steer(engine, tmp_path, tensors, HOOK, *flags, "--scales=1", "--max-tokens=1")
        assert result.value
        assert rows(result)[0]["feature"] == best
        shown = [float(word) for word in result.output.split()[2::2]]
        assert shown == pytest.approx([before[best], after[best]], abs=0.1)
    assert len(set(picked)) > 1


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({"W_dec": None}, [HOOK], "it has no tensor 'W_dec'; it has "),
        ({"b_enc": None}, [HOOK], "it has no tensor 'b_enc'; it has "),
        ({"W_dec": np.ones((8, 768))}, [HOOK], "W_dec is (8, 768), but the model is 576 wide"),
        ({"b_enc": np.full(FEATURES, -1e6)}, [HOOK], "the concept raises no feature"),
        ({}, [HOOK, "--feature=64"], "feature must be from 0 to 63"),
        ({}, [HOOK, "--feature=-1"], "feature must be from 0 to 63"),
        ({}, ["--hook-name=blocks.3.hook_mlp_out"], "hook_name must be"),
        ({}, ["--hook-name=blocks.0.hook_resid_pre"], "hook_name must be"),
        ({}, ["--hook-name=blocks.30.hook_resid_post"], "layer"),
    ],
)
def test_steering_says_what_is_wrong_with_an_autoencoder(engine, tmp_path, changes, arguments, message):
    tensors = {name: each for name, each in (random_tensors(576) | changes).items() if each is not None}
    assert message in steer(engine, tmp_path, tensors, *arguments).failure.message
