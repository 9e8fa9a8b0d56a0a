"""Models with recurrent layers, through the engine, against transformers."""

import random

import numpy as np
import pytest
import torch

from engine.protocol import commands, events
from engine.protocol.errors import EngineError
from engine.protocol.examination import Recipe
from engine.protocol.values import LoraFile
from tests import tiny_families
from tests.engine.api.pie.support import CURRENT, Guest, assert_tops, matches
from tests.engine.debug.support import Live
from tests.lora_files import DENSE, save_peft
from tests.reference import Reference
from tests.support import Engine

X = np.random.default_rng(5).integers(5, 250, 700).tolist()
PRELUDE = f"""X = {X}
ctx = inferlet.Context()
async def top(ctx):
    found = await ctx.distribution(4)
    return ctx.tokens, (found.ids, found.probs)
"""
TOLERANCE = 5e-3


class Hybrid(Engine):
    """It has 64 pages, and so only 8 states."""

    reuses = True

    def __init__(self, family, folder):
        source, path = tiny_families.saved(family)
        self.reference, self.adapted = (
            Reference(source),
            save_peft(source, folder / "own", size=0.05, target_modules=DENSE),
        )
        super().__init__(
            path, kv_tokens=1024, kv_type="f32", threads=1, loras=(LoraFile.at(str(folder / "own")),)
        )
        self.info = self.wait_for(events.ModelLoaded).model

    def fresh(self, body):
        self.ask(commands.ForgetPrefixes())
        return self.do(PRELUDE + body)

    @torch.no_grad()
    def logits(self, tokens, reference=None):
        return (reference or self.reference).model(torch.tensor([tokens])).logits[0].numpy()

    def check(self, found):
        assert found
        wrong = [len(tokens) for tokens, top in found if not matches(top, self.logits(tokens)[-1], TOLERANCE)]
        assert wrong == []

    def replayed(self, result):
        first, last = result.events[0].seq, result.events[-1].seq
        return sum(
            each.replayed
            for each in self.events
            if isinstance(each, events.BatchRan) and first < each.seq < last
        )


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    with Hybrid("qwen3_5_text", tmp_path_factory.mktemp("lora")) as engine:
        yield engine


OTHERS = "lfm2", "granitemoehybrid", "nemotron_h"


@pytest.fixture(
    scope="module", params=["qwen", *(pytest.param(each, marks=pytest.mark.slow) for each in OTHERS)]
)
def hybrid(request, tmp_path_factory):
    if request.param == "qwen":
        yield request.getfixturevalue("qwen")
    else:
        with Hybrid(request.param, tmp_path_factory.mktemp("lora")) as engine:
            yield engine


def random_script(choose):
    steps, length = [], 40
    for _ in range(6):
        back, count = choose.choice([0, 0, 1, 5, length - 1]), choose.choice([0, 1, 2, 20, 70])
        start, drawn = choose.randrange(600), choose.choice([0, 1, 3, 35])
        back = min(back, length - 1)
        length += count - back + drawn
        steps.append((back, start, count, drawn, choose.choice(["", "fork", "score", "evict", "export"])))
    return steps


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 6))])
def test_forks_rewinds_and_evictions_in_any_order_give_the_models_logits(hybrid, seed):
    choose = random.Random(seed)
    result = hybrid.fresh(f"""
ctx.extend(X[:40])
async def follow(own, steps):
    found = []
    for back, start, count, drawn, then in steps:
        own.rewind(back)
        own.extend(X[start : start + count])
        await own.generate(drawn, allowed=X)
        if then == "fork":
            own = own.fork()
        elif then == "score":
            await own.score(X[:9])
        elif then == "evict":
            inferlet.Page.allocate(32)
        elif then == "export":
            own.export(name := str(id(own)))
            own = inferlet.Context.from_export(name)
            inferlet.release(name)
        found.append(await top(own))
    return found
scripts = {[random_script(choose) for _ in range(6)]}
return sum(await asyncio.gather(*(follow(ctx.fork(), steps) for steps in scripts)), [])
""")
    hybrid.check(result.value)
    assert hybrid.replayed(result) > 0
    assert hybrid.pages_used == 0


def test_scores_and_linear_drafts_have_several_outputs(hybrid):
    scores, plain, drafted = hybrid.fresh("""
ctx.extend(X[:20])
plain = (await ctx.fork().generate(12, 0, allowed=X)).ids
def guess(tokens):
    return [[*plain[len(tokens) - 20 :][:2], 3, 3]]
return await ctx.score(X[20:320]), plain, (await ctx.generate(12, 0, allowed=X, drafter=guess)).ids
""").value
    expected = torch.tensor(hybrid.logits(X[:320])).log_softmax(-1)[range(19, 319), X[20:320]]
    assert scores == pytest.approx(expected.tolist(), abs=TOLERANCE)
    allowed = sorted(set(X))
    assert drafted == plain == [allowed[n] for n in hybrid.logits(X[:20] + plain)[19:-1, allowed].argmax(1)]


def test_a_replay_repeats_the_steering_and_the_lora_of_each_token(hybrid):
    vector = np.random.default_rng(0).normal(size=hybrid.reference.model.config.hidden_size).tolist()
    result = hybrid.fresh(f"""
ctx.extend(X[:10])
ctx.steer(0, inferlet.Vector({vector}))
for token in X[10:20]:
    ctx.append(token)
    await ctx.distribution()
ctx.steer(0, None)
for token in X[20:25]:
    ctx.append(token)
    await ctx.distribution()
other = inferlet.Context()
other.use_adapter("own")
other.extend(X[:25])
await other.distribution()
for each in (ctx, other):
    each.rewind(3)
    each.append(X[22])
return await top(ctx), await top(other)
""")
    (_, steered), (_, adapted) = result.value
    with hybrid.reference.steered({0: vector}, slice(10, 20)):
        assert matches(steered, hybrid.logits(X[:23])[-1], TOLERANCE)
    assert matches(adapted, hybrid.logits(X[:23], hybrid.adapted)[-1], TOLERANCE)
    assert not matches(adapted, hybrid.logits(X[:23])[-1], TOLERANCE)
    assert hybrid.replayed(result) >= 12 + 22


def test_a_rewind_and_a_prompt_that_is_sent_again_replay_only_a_few_tokens(qwen):
    first = qwen.fresh(
        "ctx.extend(X[:600])\nawait ctx.distribution()\nctx.rewind(5)\nreturn [await top(ctx)]"
    )
    again = qwen.do(PRELUDE + "ctx.extend(X[:597] + X[:30])\nreturn [await top(ctx)]")
    assert [each.reused for each in again.of(events.PassSubmitted)] == [True, False]
    for result in (first, again):
        qwen.check(result.value)
        assert qwen.replayed(result) <= 32


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.slow)])
def test_many_more_forks_than_states_take_turns_and_replay_little(qwen, count):
    result = qwen.fresh(f"""
ctx.extend(X[:48])
async def go_on(number):
    with ctx.fork() as own:
        await own.generate(8, allowed=X)
        return await top(own)
return (await asyncio.gather(*map(go_on, range({count}))))[:: {count // 10}]
""")
    qwen.check(result.value)
    assert max(len(batch) for batch in qwen.batches(result)) == qwen.info.states // 2 == 4
    assert qwen.replayed(result) < 8 * count  # Taking turns at every token would replay 36 tokens a fork.
    assert 0 < len(qwen.wait_for(events.StatesChanged).pages) <= 8


def test_the_inspector_and_a_what_if_compute_the_same(hybrid):
    config = hybrid.reference.model.config
    result = hybrid.fresh("""
ctx.extend(X[:70])
answer = await ctx.generate(6, allowed=X)
layers = ctx.model.attention_layers
return ctx.tokens, layers, await ctx.attention(layers[-1]), (await ctx.hidden(0)).tolist()
""")
    tokens, layers, weights, hidden = result.value
    with torch.no_grad():
        found = hybrid.reference.model(
            torch.tensor([tokens]), output_attentions=True, output_hidden_states=True
        )
    attention = torch.cat([each for each in found.attentions if each is not None]).numpy()
    assert len(layers) == len(attention) < config.num_hidden_layers
    assert weights == pytest.approx(attention[-1, :, -1].mean(0).tolist(), abs=1e-3)
    assert hidden == pytest.approx(found.hidden_states[1][0, -1].tolist(), abs=TOLERANCE)

    recipe, logits = Recipe(hybrid.info.name, tokens, list(range(len(tokens)))), found.logits[0].numpy()
    for index in (72, 3, 40):
        ours = np.frombuffer(hybrid.ask(commands.ReadLogits(recipe, index)), np.float32)
        assert np.abs(ours - logits[index]).max() < TOLERANCE
    seen = hybrid.ask(commands.ReadAttention(recipe, 50))
    assert seen.layers == layers
    assert np.abs(np.frombuffer(seen.weights, np.float32) - attention[:, :, 50, :51].ravel()).max() < 1e-3
    lens = hybrid.ask(commands.ReadLens(recipe, 50, 9))
    assert len(lens) == config.num_hidden_layers
    assert lens[-1].logprob == pytest.approx(found.logits[0, 50].log_softmax(-1)[9].item(), abs=TOLERANCE)
    with pytest.raises(EngineError, match="cannot hide tokens"):
        hybrid.ask(commands.ReadLogits(Recipe(hybrid.info.name, X[:4], [0, 1, 2, 3], [(2, [0, 1])]), 3))

    drawn = result.of(events.TokenChosen)
    what_if = Live.branch(hybrid, result.events[0].run, drawn[3].moment).finish()
    assert what_if.value[0] == tokens


def test_the_head_leaves_the_states_alone(qwen):
    own, other, after = qwen.fresh("""
ctx.extend(X[:9])
found = await (await ctx.hidden()).logits().top(4)
own = await top(ctx)
ctx.append(X[9])
return own, (ctx.tokens[:-1], (found.ids, found.probs)), await top(ctx)
""").value
    qwen.check([own, other, after])


def test_a_component_appends_forks_and_rolls_back(qwen):
    first, forked, rolled = Guest(qwen, CURRENT)(
        """
        pages = allocate(PAGE, 4)
        build(q, x[:32], pages[:2]).execute()
        forks = [ask(q, x[32:35], pages[:3], 32), ask(q, x[50:52], [*pages[:2], pages[3]], 32)]
        return [tops(each) for each in [*forks, ask(q, x[60:61], pages[:2], 20)]]
        """,
        x=X,
    )
    for tops, tokens in [(first, X[:35]), (forked, X[:32] + X[50:52]), (rolled, X[:20] + X[60:61])]:
        assert_tops(tops, qwen.logits(tokens)[-1:])


PAGES = "queue, pages = inferlet.Queue(), inferlet.Page.allocate(3)\nqueue.forward(X[:32], pages[:2])\n"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("ctx.hide(1, 3)", "cannot hide tokens"),
        ("await ctx.generate(3, drafter=lambda _: [[5], [6]])", "a tree of drafts"),
        (PAGES + "queue.forward(X[:1], pages, 32, mask=[[False] * 32 + [True]])", "take a mask"),
        (PAGES + "queue.forward(X[:1], pages, 32, positions=[40])", "cannot take positions"),
        (
            PAGES + "queue.forward(X[:1], [pages[1], pages[0], pages[2]], 32)",
            "not written one after the other",
        ),
        (PAGES + "queue.forward(X[:1], pages[1:], 16)", "not written one after the other"),
        (PAGES + "queue.forward(X[:1], pages, 40)", "not written one after the other"),
        (
            PAGES + "queue.forward(X[:1], pages[:1], 3)\nqueue.forward(X[:1], pages, 32)",
            "not written one after",
        ),
    ],
)
def test_what_recurrent_layers_cannot_do_is_refused_with_the_reason(qwen, body, reason):
    message = qwen.fresh("ctx.extend(X[:9])\n" + body).failure.message
    assert f"{qwen.info.name} cannot" in message
    assert reason in message
    assert "its recurrent layers read every token once" in message


def test_a_model_says_what_it_supports(qwen, engine):
    body = (
        "return [name for name in ('masks', 'positions', 'splicing', 'layers') if ctx.model.supports(name)]"
    )
    assert qwen.fresh(body).value == ["layers"]
    assert engine.do(PRELUDE + body).value == ["masks", "positions", "splicing", "layers"]
    assert "not 'hide'" in qwen.fresh("ctx.model.supports('hide')").failure.message
    assert "layer 0 of" in qwen.fresh("ctx.append(5)\nawait ctx.attention(0)").failure.message


def test_a_state_goes_when_its_token_is_overwritten(qwen):
    counts = []
    for token in range(5, 9):
        result = qwen.fresh(f"ctx.extend([{token}] * 16)\nawait ctx.distribution()")
        (page,) = result.of(events.PagesChanged)[0].added
        counts.append(qwen.wait_for(events.StatesChanged).pages.count(page))
    assert counts[-1] == 1
