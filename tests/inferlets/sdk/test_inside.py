"""Logit arithmetic, hidden states, attention, steering and compaction, against transformers."""

import textwrap

import numpy as np
import pytest
import torch

from engine.models.convert import convert
from engine.protocol import events
from engine.protocol.commands import LoadModel, ReadLogits
from engine.protocol.values import ModelOptions
from tests import mock_device, tiny_models
from tests.engine.backend.test_architectures import FAMILIES, IDS, tolerance_of
from tests.reference import Reference
from tests.support import Engine
from workbench.state.analysis.recipes import RecipeBuilder
from workbench.state.session.session import Session

X = np.random.default_rng(1).integers(3, 280, 60).tolist()
_OTHERS = ["qwen3", "gemma2", "gpt2", "llama on a device", "llama dense"]
PRELUDE = f"""
X = {X}
def on(tokens, name=None):
    ctx = inferlet.Context(inferlet.model(name))
    ctx.extend(tokens)
    return ctx
async def all_of(logits):
    return await logits.logprob(range(320))
"""


def converted(folder, family, **changes):
    make_tokenizer, config = FAMILIES[family]
    tiny_models.save(folder, make_tokenizer(), family, **IDS, **(config | {"num_hidden_layers": 3} | changes))
    convert(folder, path := folder / "model.gguf", "tiny", "F32", lambda *_: None)
    return str(path), Reference(folder)


class Lab(Engine):
    def load(self, name, path, **options):
        self.ask(LoadModel(path, ModelOptions(512, "f32", 1, **options), name, replace=name == "main"))

    def go(self, body):
        return self.do(PRELUDE + textwrap.dedent(body))


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab() as lab:
        path, lab.reference = converted(tmp_path_factory.mktemp("main"), "llama")
        lab.load("main", path)
        path, lab.other = converted(tmp_path_factory.mktemp("other"), "llama", num_hidden_layers=1)
        lab.load("other", path)
        lab.load("foreign", converted(tmp_path_factory.mktemp("foreign"), "mistral")[0])
        yield lab


def log_softmax(logits):
    return torch.as_tensor(logits).double().log_softmax(-1).numpy()


def close(ours, expected, tolerance=1e-3):
    assert np.abs(np.array(ours, float) - expected).max() < tolerance


def test_arithmetic_across_contexts_and_models(lab):
    result = lab.go(
        """
        contexts = on(X[:20]), on(X[10:20]), on(X[:20], "other")
        await asyncio.sleep(0.01)  # a guest that has computed for long, as in compiling, holds up no batch
        c, u, o = [await each.logits() for each in contexts]
        guided = u + 1.5 * (c - u)
        top = await guided.top(5)
        return (
            await all_of(guided),
            await all_of(sum([c.log_softmax(), -o.log_softmax() / 2])),
            (top.ids, top.probs, top.entropy, await guided.entropy(), await guided.sample(0)),
            (await c.kl(o), await c.js(o), await c.above(0.3)),
        )
        """
    )
    guided, mixed, (ids, probs, *entropies, greedy), (kl, js, above) = result.value
    c, u, o = (
        log_softmax(model.logits(x)[-1])
        for model, x in [(lab.reference, X[:20]), (lab.reference, X[10:20]), (lab.other, X[:20])]
    )
    expected = log_softmax(u + 1.5 * (c - u))
    close(guided, expected)
    close(mixed, log_softmax(c - o / 2))
    assert [greedy, *ids[1:]] == ids == np.argsort(-expected)[:5].tolist()
    close([*probs, *entropies], [*np.exp(expected[ids]), *[-np.exp(expected) @ expected] * 2])
    middle = np.log((np.exp(c) + np.exp(o)) / 2)
    close([kl, js], [np.exp(c) @ (c - o), (np.exp(c) @ (c - middle) + np.exp(o) @ (o - middle)) / 2])
    assert above == (c >= c.max() + np.log(0.3)).nonzero()[0].tolist()
    assert sorted(map(len, lab.batches(result))) == [1, 2]  # awaited one after the other, and yet together

    told = result.of(events.LogitsCombined)[-1]
    assert (told.formula, told.choice.token) == ("a + 1.5 * (b - a)", greedy)
    close([each.probs for each in told.operands], np.exp([u, c])[:, told.distribution.ids])


def test_a_banned_token_stays_out_and_draws_follow_the_softmax(lab):
    listed, logprobs, draws, kl = lab.go(
        """
        a, b = await on(X[:9]).logits(), await on(X[:5]).logits()
        few = 0 * a.keep([3, 4, 5, 6]) - b.ban([6]) + b
        draws = [await few.sample() for _ in range(150)]
        return (await few.top()).ids, list(map(str, await few.logprob([6, 7]))), draws, str(await a.kl(few))
        """
    ).value
    assert (sorted(listed), logprobs, kl) == ([3, 4, 5], ["-inf", "-inf"], "inf")
    assert all(30 < draws.count(token) < 70 for token in (3, 4, 5))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("(a.keep([1]) + a.keep([2])).sample()", "no token is left"),
        ("(a * 1e30 * 1e30).top()", "overflowed"),
        ("(a - await on(X[:3], 'foreign').logits()).top()", "main and foreign have different vocabularies"),
        ("sum([a * 2 for _ in range(200)]).top()", "can have 256 operands"),
        ("a.keep([320]).top()", "must be from 0 to 319"),
        ("(a * a).top()", "a factor must be a number"),
        ("ctx.hidden(3)", "layers 0 to 2, or -3 to -1, and not 3"),
        ("ctx.attention(0, 4)", "heads 0 to 3"),
        ("inferlet.Context().attention()", "the context is empty"),
        ("ctx.steer(0, await ctx.hidden(), 1e9)", "within ±1,000,000"),
        ("ctx.steer(0, await on(X[:3], 'foreign').hidden())", "has 256 values, not 128"),
        ("ctx.steer(0, [1.0])", "must be a Vector"),
        ("inferlet.Vector([1, 2])", "has 256 values, not 2"),
    ],
)
def test_a_wrong_call_is_an_exception_with_the_cause(lab, call, reason):
    failure = lab.go(f"ctx = on(X[:4]); a = await ctx.logits()\nawait {call}").failure
    assert failure.kind == "exception"
    assert reason in failure.message


def test_handles_go_back_with_their_last_reference(engine):
    body = "ctx = inferlet.Context(); ctx.fill('a'); kept = []\nfor _ in range(6000): {}(await ctx.logits())"
    assert engine.do(body.format("")).failure is None
    assert "passed the limit of 1024 MiB" in engine.do(body.format("kept.append")).failure.message


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(each, marks=pytest.mark.slow) for each in _OTHERS)]
)
def test_hidden_states_their_logits_attention_and_steering(tmp_path, family, monkeypatch):
    path, reference = converted(tmp_path, family.split()[0])
    tolerance = 2 * tolerance_of(family)
    if "dense" in family:
        monkeypatch.setenv("LLAMA_KV_ROWS_DISABLE", "1")
    with mock_device.worker() as worker, Lab() as lab:
        lab.load("main", path, **({"workers": (worker,), "gpu_layers": 3} if "device" in family else {}))
        result = lab.go(
            """
            ctx, other = on(X[:21]), on(X[30:40])
            states = [await ctx.hidden(layer) for layer in range(ctx.model.layers)]
            lens = [await all_of(each) for each in [state.logits() for state in states]]
            attention = [await ctx.attention(), await ctx.attention(1), await ctx.attention(-1, 2)]
            direction = states[1] - await other.hidden(1)
            steered, twice, plain = ctx.fork(), ctx.fork(), ctx.fork()
            steered.steer(1, direction, 0.5)
            twice.steer(0, direction)
            twice.steer(0, inferlet.Vector(direction.tolist()) / -4)
            twice.steer(-1, direction)
            for each in (steered, twice, plain):
                each.extend(X[21:24])
            logits = [await each.logits() for each in (steered, twice, plain)]
            found = [await all_of(each) for each in logits]
            steered.steer(1, None)
            steered.append(X[24])
            found.append(await all_of(await steered.logits()))
            return [each.tolist() for each in states], lens, attention, direction.norm(), found
            """
        )
        states, lens, attention, norm, found = result.value
        expected = reference.layer_outputs(X[:21])[:, -1]
        close(states, expected, tolerance * np.abs(expected).max())
        close(lens, log_softmax(reference.head(expected)), tolerance)
        weights = reference.attention(X[:21])[:, :, -1]
        close(attention, [weights.mean((0, 1)), weights[1].mean(0), weights[2, 2]], tolerance)
        direction = expected[1] - reference.layer_outputs(X[30:40])[1, -1]
        assert norm == pytest.approx(np.linalg.norm(direction), tolerance)
        cases = [
            (24, {1: direction / 2}),
            (24, {0: direction / -4, 2: direction}),
            (24, {}),
            (25, {1: direction / 2}),
        ]
        for ours, (length, vectors) in zip(found, cases, strict=True):
            with reference.steered(vectors, slice(21, 24)):
                close(ours, log_softmax(reference.logits(X[:length])[-1]), tolerance)
        assert 3 in map(len, lab.batches(result))

        session = Session()  # the inspector can compute the steered context again
        session.apply(lab.events)
        reckoning = RecipeBuilder.of_input("main", session.runs[-1].tree.branches[2].tip)
        again = np.frombuffer(lab.ask(ReadLogits(reckoning.recipe, reckoning.input)), np.float32)
        close(log_softmax(again.copy()), found[-1], tolerance)


@pytest.mark.parametrize("seed", range(4))
def test_compacting_changes_no_logits_and_spares_forks(lab, seed):
    random = np.random.default_rng(seed)
    rounds = [(end, sorted(random.choice(end - 1, 14, replace=False).tolist())) for end in (37, 45, 59)]
    result = lab.go(
        f"""
        ctx, found, forks = on([]), [], []
        for end, hidden in {rounds}:
            ctx.extend(X[len(ctx.tokens) : end])
            await ctx.distribution()
            if {seed % 2}:
                forks.append(ctx.fork())
            for index in hidden:
                ctx.hide(index, index + 1)
            ctx.compact()
            ctx.append(X[end])
            found.append(await all_of(await ctx.logits()))
        for fork in forks:
            fork.append(X[len(fork.tokens)])
        return found, [await all_of(await fork.logits()) for fork in forks[:1]], await ctx.attention()
        """
    )
    found, forks, attention = result.value
    visible = np.tri(60, dtype=bool)
    for end, hidden in rounds:
        visible[end:, hidden] = False
    close(found, log_softmax(lab.reference.logits(X, None, visible)[[37, 45, 59]]))
    for fork in forks:
        close(fork, log_softmax(lab.reference.logits(X[:38])[-1]))
    close(attention, lab.reference.attention(X, None, visible)[:, :, -1].mean((0, 1)))

    session = Session()
    session.apply(lab.events[: lab.events.index(result.of(events.PassSubmitted)[-1]) + 1])
    run = session.runs[-1]
    (queue,) = (each for each in run.activity.queues.values() if each.branch is run.tree.branches[0])
    held = [
        token.position for page in queue.pages for token in session.traffic.pools["main"].page(page).tokens
    ]
    assert held == visible[-1].nonzero()[0].tolist()
    reckoning = RecipeBuilder.of_input("main", run.tree.branches[0].tip)
    again = np.frombuffer(lab.ask(ReadLogits(reckoning.recipe, reckoning.input)), np.float32)
    close(log_softmax(again.copy()), found[-1])
    assert lab.pages_used == 0
