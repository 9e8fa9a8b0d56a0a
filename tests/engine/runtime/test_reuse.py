"""The same bits in any batch, pages that are reused, and contexts that are evicted."""

import random

import numpy as np
import pytest

from engine.protocol import commands, events
from engine.protocol.values import Sender
from tests.engine.api.pie.support import CURRENT, Guest, matches
from tests.engine.debug.support import Live
from tests.support import MODEL, Engine, in_main, program
from workbench.state.analysis.recipes import RecipeBuilder
from workbench.state.session.session import Session

X = np.random.default_rng(3).integers(300, 9000, 400).tolist()
PRELUDE = f"X = {X}\nctx = inferlet.Context()\n"
NOISE = in_main(
    PRELUDE
    + """
import random
while True:
    contexts = [inferlet.Context() for _ in range(random.randint(1, 3))]
    for each in contexts:
        each.priority = random.choice(["low", "normal", "normal", "high"])
        each.extend(random.choices(X, k=random.choice([1, 3, 9, 20, 70])))
    await asyncio.gather(*(each.generate(2) for each in contexts))
"""
)


@pytest.fixture(scope="module")
def exact(quantized_gguf):
    with Engine(MODEL, kv_tokens=512, threads=1) as engine:
        engine.reuses = True
        yield engine


def fresh(engine, body, seed=0):
    engine.ask(commands.ForgetPrefixes())
    return engine.do(PRELUDE + body, seed)


def passes(result):
    return [
        ("reused" if each.reused else "ran", len(each.tokens)) for each in result.of(events.PassSubmitted)
    ]


def random_body(seed):
    choose, lines, length = random.Random(seed), ["found = []"], 0
    for _ in range(4):
        count, start = choose.choice([2, 17, 64, 90]), choose.randrange(300)
        back = choose.choice([0, 0, 1, min(count - 1, 30)])
        length += count - back + 2
        lines += [
            f"ctx.extend(X[{start}:{start + count}])",
            choose.choice(["pass", "ctx = ctx.fork()", "await ctx.hidden(3)", "await ctx.attention()"]),
            f"ctx.rewind({back})",
            "found.append((await ctx.generate(2, 1.0, allowed=X)).logprobs)",
        ]
        if length > 150:
            break
    return "\n".join([*lines, "return found, await ctx.score(X[:3])"])


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 8))])
def test_a_plain_context_gets_the_same_bits_however_it_is_computed(exact, seed):
    body = random_body(seed)
    alone = fresh(exact, body)
    assert exact.do(PRELUDE + body).value == alone.value, "on reused pages"

    exact.ask(commands.ForgetPrefixes())
    others = [exact.launch(NOISE, seed=seed + n) for n in range(2)]
    assert exact.do(PRELUDE + "ctx.priority = 'low'\n" * (seed % 2) + body).value == alone.value, (
        "beside others"
    )
    for other in others:
        exact.ask(commands.Stop(other))

    squeeze = "inferlet.Page.allocate(32)\nfound.append"
    evicted = fresh(exact, body.replace("found.append", squeeze))
    assert (evicted.value, bool(evicted.of(events.ContextEvicted))) == (alone.value, True)

    exact.ask(commands.ForgetPrefixes())
    drawn = [each for each in alone.of(events.TokenChosen) if each.choice.sampler]
    what_if = Live.branch(exact, alone.events[0].run, drawn[-1].moment).finish()
    logprobs = [[each.choice.logprob for each in run.of(events.TokenChosen)] for run in (what_if, alone)]
    assert logprobs[0] == logprobs[1]

    for result in (alone, evicted):
        session = Session()  # It has only the run's own events.
        session.apply([exact.wait_for(events.ModelLoaded), *result.events])
        tokens = [
            token for branch in session.runs[0].tree.branches for token in branch.tokens if token.choice
        ]
        for token in [each for each in tokens if each.choice.sampler][::3]:
            builder = RecipeBuilder.of_prediction(exact.wait_for(events.ModelLoaded).model.name, token)
            (again,) = exact.ask(commands.Score(builder.recipe, [(builder.input, token.id)]))
            logits = np.frombuffer(exact.ask(commands.ReadLogits(builder.recipe, builder.input)), np.float32)
            assert again.distribution.probs == pytest.approx(token.distribution.probs, rel=1e-5)
            assert logits[token.id] - token.distribution.log_total == pytest.approx(token.logprob, abs=1e-5)


def test_a_typed_answer_reuses_the_pages_of_the_generated_one(exact):
    ask = "ctx.user(ctx.model.detokenize(range(1000, 1080)))\n"
    first = fresh(
        exact, ask + "return await ctx.generate(24, 0, allowed=ctx.model.tokenize(' one two three'))"
    )
    later = exact.do(
        PRELUDE + ask + f"ctx.assistant({first.text!r})\nctx.user('Why?')\nawait ctx.distribution()"
    )
    assert passes(later)[0] == ("reused", sum(count for _, count in passes(first)))


def test_a_prefix_is_reused_as_a_pass_of_its_own_run_and_a_miss_says_why(engine, reference, monkeypatch):
    monkeypatch.setattr(engine, "reuses", True)
    top = "\nfound = await ctx.distribution()\nreturn found.ids, found.probs"
    first = fresh(engine, "ctx.extend(X[:100])" + top)
    assert passes(first) == [("ran", 100)]
    other = [*X[:70], 5, *X[71:100]]
    for body, tokens, reused, miss in [
        ("ctx.extend(X[:100])", X[:100], 96, None),
        ("ctx.extend(X[:96])", X[:96], 80, None),
        (f"ctx.extend({other})", other, 64, (70, "token")),
        ("ctx.extend(X[:130])", X[:130], 96, (96, "new")),
        ("ctx.extend(X[:40]), ctx.extend(X[40:60])", X[:60], 0, (0, "kernel")),
    ]:
        result = engine.do(PRELUDE + body + top)
        assert passes(result) == [*[("reused", reused)] * bool(reused), ("ran", len(tokens) - reused)]
        assert [(each.position, each.reason) for each in result.of(events.PrefixMissed)] == [miss] * bool(
            miss
        )
        assert matches(result.value, reference.logits(tokens)[-1])
        own = {each.pass_id for each in result.of(events.PassSubmitted)}
        assert {each.after[0] for each in result.of(events.PassSubmitted) if each.after} <= own
    assert engine.pages_used == 0

    hiding = "ctx.extend(X[:100]), ctx.hide(20, 50), ctx.compact(), ctx.extend(X[100:103])"
    result, visible = engine.do(PRELUDE + hiding + top), np.tri(103, dtype=bool)
    visible[100:, 20:50] = False
    assert passes(result)[0] == ("reused", 96)
    assert matches(result.value, expected := reference.logits(X[:103], None, visible)[-1])
    session = Session()
    session.apply([engine.wait_for(events.ModelLoaded), *result.events])
    branch = session.runs[0].tree.branches[0]
    builder = RecipeBuilder.of_input(branch.pieces.model.name, branch.tip)
    again = np.frombuffer(engine.ask(commands.ReadLogits(builder.recipe, builder.input)), np.float32)
    assert np.abs(again - expected).max() < 1e-3

    scored = engine.do(PRELUDE + "ctx.append(X[0])\nreturn await ctx.score(X[1:100])").value
    assert scored == pytest.approx(reference.logprobs(X[:100])[range(99), X[1:100]], abs=1e-3)


def test_the_least_recently_used_pages_go_first_and_users_share_none(tiny):
    def prompt(token, space=None):
        source = program(
            in_main(f"ctx = inferlet.Context()\nctx.extend([{token}] * 49)\nawait ctx.distribution()")
        )
        sender = space and Sender(space, 1, space, space, False)
        return engine.finish(engine.client.request(commands.Launch(source), sender).result())

    with Engine(tiny, kv_tokens=160, threads=1) as engine:
        assert [passes(prompt(token))[0] for token in (5, 6, 5, 7)] == [
            *[("ran", 49)] * 2,
            ("reused", 48),
            ("ran", 49),
        ]
        prompt(8)  # The pool has ten pages. Each prompt needs four, and leaves three in the cache.
        assert passes(prompt(5))[0] == ("reused", 48)
        assert [each.reason for each in prompt(6).of(events.PrefixMissed)] == ["evicted"]
        stranger = prompt(6, "ada")
        assert (passes(stranger), stranger.of(events.PrefixMissed)[0].reason) == ([("ran", 49)], "new")


def test_pages_that_were_never_computed_or_were_overwritten_are_not_reused(tiny):
    top = "(await ctx.distribution()).probs"
    with Engine(tiny, kv_tokens=2048, kv_type="f32", threads=1) as engine:
        filled = "ctx = inferlet.Context()\nctx.extend(list(range(3, 200)))\n"
        expected = engine.do(f"{filled}return {top}").value
        engine.ask(commands.ForgetPrefixes())
        engine.reuses = True
        engine.do(f"{filled}ctx.fork()")  # It ends before its pass runs.
        assert engine.do(f"{filled}return {top}").value == pytest.approx(expected, abs=1e-6)

        bystander = engine.launch(
            in_main(f"{filled}{top}\nawait inferlet.receive()\nctx.rewind(1)\nctx.append(199)\nreturn {top}")
        )
        engine.wait_for(events.RunWaiting, bystander)
        engine.do(f"{filled}ctx.export('e')")
        Guest(engine, CURRENT)("tops(ask(q, [9] * 16, common.import_resources(q, PAGE, 'e')))")
        tampered = engine.do(
            f"ctx = inferlet.Context.from_export('e')\nctx.extend([7] * 40)\nreturn {top}"
        ).value
        engine.ask(commands.SendMessage(bystander, "go"))
        assert engine.finish(bystander).value == pytest.approx(expected, abs=1e-6)
        assert engine.do(f"{filled}ctx.extend([7] * 40)\nreturn {top}").value != pytest.approx(
            tampered, abs=1e-6
        )


SWARM = """
async def question(n):
    base = inferlet.Context()
    base.extend(X[n * 20 :][:35])
    return await asyncio.gather(*(answer(base.fork(), k) for k in range(6)))
async def answer(ctx, k):
    if k == 5:
        for _ in range(20):
            ctx.append((await ctx.distribution()).ids[0])
    elif k == 4:
        [text async for text in ctx.stream(40, allowed=X)]
    else:
        await ctx.generate(70, allowed=X, drafter=(lambda tokens: [tokens[-3:]]) if k == 3 else None)
    return ctx.tokens
return await inferlet.map(question, range(4))
"""


def test_a_job_that_outgrows_the_pool_finishes_with_the_same_results(tmp_path):
    from engine.models.convert import convert
    from tests import tiny_models

    tiny_models.save(tmp_path, tiny_models.byte_level())
    convert(tmp_path, path := tmp_path / "q8.gguf", "tiny", "Q8_0", lambda *_: None)
    results = []
    for kv_tokens in (8192, 400, 128):
        with Engine(path, kv_tokens=kv_tokens, threads=1) as engine:
            assert engine.wait_for(events.ModelLoaded).model.exact
            results.append(engine.do(f"X = {[3 + token % 250 for token in X]}" + SWARM))
            assert engine.pages_used == 0
    assert results[0].value == results[1].value == results[2].value
    assert [bool(each.of(events.ContextEvicted)) for each in results] == [False, True, True]
    assert not results[2].of(events.Notice)


def test_an_idle_context_starves_nobody_and_only_what_could_never_fit_fails(tiny):
    def job(count, then=""):
        return in_main(
            f"ctx = inferlet.Context()\nctx.extend([{count}] * {count})\nawait ctx.distribution()\n{then}"
        )

    with Engine(tiny, kv_tokens=256, threads=1) as engine:
        hog = engine.launch(job(250, "await inferlet.receive()\nreturn len(await ctx.score([5, 6]))"))
        engine.wait_for(events.RunWaiting, hog)
        assert engine.run(job(200)).failure is None
        assert "one context needs 17 pages" in engine.run(job(257)).failure.message
        engine.ask(commands.SendMessage(hog, "go"))
        result = engine.finish(hog)
        assert (result.value, result.of(events.ContextEvicted)[0].tokens) == (2, 250)


def test_a_run_alone_forms_the_same_batches_at_any_speed(tiny):
    body = """
    import time
    async def one(n):
        ctx = inferlet.Context()
        end = time.perf_counter() + DELAY * (n % 2)
        while time.perf_counter() < end:
            pass
        ctx.fill("abc " * (n + 1))
        return (await ctx.generate(4 + n, allowed=range(5, 200))).logprobs
    return await inferlet.map(one, range(6), 3)
    """
    with Engine(tiny, threads=1) as engine:
        assert not engine.wait_for(events.ModelLoaded).model.exact
        results = [engine.do(body.replace("DELAY", delay)) for delay in ("0", "0.12")]
        quick, slow = ([[size for _, size in batch] for batch in engine.batches(each)] for each in results)
    assert (quick, results[0].value) == (slow, results[1].value)


def test_attention_that_lacks_a_spare_page_runs_on_its_own_pages_and_gives_the_same_numbers(tiny):
    ask = """ctx = inferlet.Context()
ctx.extend(range(5, {}))
await ctx.distribution()
return [await ctx.attention(), (await ctx.distribution()).probs]"""
    export = "other = inferlet.Context()\nother.extend([9] * 48)\nother.export('kept')\n"
    with Engine(tiny, kv_tokens=512, threads=1) as roomy, Engine(tiny, kv_tokens=128, threads=1) as short:
        for body in (ask.format(131), export + ask.format(75)):
            expected, result = roomy.do(body), short.do(body)
            assert not result.of(events.ContextEvicted)
            for found, wanted in zip(result.value, expected.value, strict=True):
                assert found == pytest.approx(wanted, abs=1e-4)
        assert "Exports hold 3 until" in short.do(ask.format(110)).failure.message


def test_a_miss_is_explained_by_the_prompt_with_the_most_tokens_in_common(exact):
    body = """
for tokens in X[100:180], X[:48] + [7], X[:48] + [9] * 30:
    with inferlet.Context() as each:
        each.extend(tokens)
        await each.distribution()
"""
    miss = fresh(exact, body).of(events.PrefixMissed)[-1]
    assert (miss.position, miss.reason) == (0, "kernel")


@pytest.mark.parametrize("shared", [24, 22])
def test_the_next_turn_goes_on_in_the_partly_filled_page_of_the_last_one(exact, shared):
    ask, words = "ctx.user('Count.')\n", "ctx.model.tokenize(' one two three')"
    first = fresh(exact, f"{ask}return (await ctx.generate(25, 0, allowed={words})).ids")
    computed = sum(count for _, count in passes(first))
    assert computed % 16 > 2
    body = f"""{ask}ctx.assistant(ctx.model.detokenize({first.value[:shared]}))
ctx.user('Why?')
return (await ctx.generate(3, 0)).logprobs"""
    later = exact.do(PRELUDE + body)
    assert passes(later)[0] == ("reused", computed - 24 + shared)
    assert later.value == fresh(exact, body).value
    assert exact.pages_used == 0

    session = Session()
    session.apply([exact.wait_for(events.ModelLoaded), *later.events])
    assert session.runs[0].tree.branches[0].reused == computed - 24 + shared


def test_another_question_copies_the_start_of_a_page_and_leaves_that_page_whole(exact):
    ask = "ctx.user('Tell me about {}.')\nreturn len(ctx.tokens), (await ctx.generate(20, 0)).logprobs".format
    alone = fresh(exact, ask("owls"))
    first = fresh(exact, ask("cats"))
    other, again = (exact.do(PRELUDE + ask(animal)) for animal in ("owls", "cats"))
    assert (other.value, again.value) == (alone.value, first.value)
    prompt = passes(first)[0][1]
    assert passes(other)[0] == ("reused", first.value[0] - len(["cats", ".", "<|im_end|>", "\n"]))
    assert passes(again)[:2] == [("reused", prompt - 1), ("ran", 1)]
