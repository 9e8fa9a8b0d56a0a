"""No read changes a later result."""

import random

import numpy as np
import pytest

from engine.protocol import events
from engine.protocol.commands import ReadLogits
from tests.inferlets.sdk.test_inside import X, close, lab, log_softmax  # noqa: F401
from workbench.state.analysis.recipes import RecipeBuilder
from workbench.state.session.session import Session

VECTORS = np.random.default_rng(2).normal(0, 0.5, (3, 256)).round(3).tolist()
READS = [
    "await ctx.distribution()",
    "await (await ctx.logits()).top()",
    "await ctx.score(X[:3])",
    "await ctx.hidden(1)",
    "await ctx.attention()",
]
START = f"""
vectors = [inferlet.Vector(each) for each in {VECTORS}]
adapter = inferlet.Adapter(rank=2, population=2, sigma=0.1)
ctx, seen = on(X[:14]), []
"""
GENERATE = "await ctx.generate(2, 0, logit_bias=dict.fromkeys(ctx.model.stop_ids, -1e9){})"
BY_HAND = """for _ in range(2):
    ctx.append(next(each for each in (await ctx.distribution()).ids if each not in ctx.model.stop_ids))"""


def random_program(seed):
    """Steps, and the length of the context is known throughout."""
    choose, length, steps = random.Random(seed), 14, []
    for _ in range(24):
        start = choose.randrange(length)
        count, end = choose.randint(1, 9), choose.randint(start + 1, length)
        step, growth = choose.choice(
            [
                (f"ctx.extend(X[{start % 50}:][:{count}])", count),
                ("generate", 2),
                (f"ctx.rewind({min(count, length - 1) // 2})", -(min(count, length - 1) // 2)),
                (f"ctx.hide({start}, {end})", 0),
                (
                    f"ctx.hide({start}, {end}); seen.append(ctx.{choose.choice(['compact', 'drop_hidden'])}())",
                    0,
                ),
                (f"try: ctx.reveal({start}, {end})\nexcept ValueError: seen.append('dropped')", 0),
                (f"ctx.steer({choose.randrange(2)}, {choose.choice(['vectors[0]', 'vectors[1]', None])})", 0),
                (f"ctx.use_adapter({choose.choice(['adapter, 1', 'adapter, 2', None])})", 0),
                ("adapter.update([1, 2], [0, 1])", 0),
                ("ctx = ctx.fork()", 0),
            ]
        )
        steps.append(step)
        length += growth
    return steps


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 100))]
)
def test_reads_change_nothing_and_greedy_generating_equals_reading_and_appending(lab, seed):  # noqa: F811
    choose, steps = random.Random(seed), random_program(seed)

    def outcome(generate, reads):
        lines = [START]
        for step in steps:
            lines += [generate if step == "generate" else step, *choose.sample(READS, choose.choice(reads))]
        ending = "ctx.append(X[0])\nreturn ctx.tokens, seen, await all_of(await ctx.logits())"
        return lab.go("\n".join([*lines, ending])).value

    *expected, logprobs = outcome(GENERATE.format(""), [0])
    drafting = GENERATE.format(", drafter=lambda tokens: [X[:2]]")
    for generate, reads in [(GENERATE.format(""), [0, 1, 2]), (BY_HAND, [0]), (drafting, [1])]:
        *found, ours = outcome(generate, reads)
        assert found == expected
        close(ours, np.array(logprobs), 2e-3)
    assert lab.pages_used == 0


@pytest.mark.parametrize("length", [16, 17, 21])
@pytest.mark.parametrize("computed", [False, True])
def test_a_prediction_has_the_new_view_and_later_tokens_see_the_old_kv(lab, length, computed):  # noqa: F811
    result = lab.go(
        f"""
        ctx = on(X[:{length}])
        if {computed}:
            await ctx.distribution()
        ctx.steer(0, inferlet.Vector({VECTORS[0]}))
        ctx.hide(2, 9)
        first = await all_of(await ctx.logits())
        await ctx.generate(1, 0, allowed=[X[{length}]])
        twin = ctx.fork()
        return first, await all_of(await twin.logits())
        """
    )
    expected = []
    for end, rows in [(length, slice(length - 1, None)), (length + 1, slice(length, None))]:
        visible = np.tri(end, dtype=bool)
        visible[rows, 2:9] = False
        with lab.reference.steered({0: np.float32(VECTORS[0])}, rows):
            expected.append(log_softmax(lab.reference.logits(X[:end], None, visible)[-1]))
    close(result.value, np.array(expected))

    def again(builder):
        return log_softmax(
            np.frombuffer(lab.ask(ReadLogits(builder.recipe, builder.input)), np.float32).copy()
        )

    session = Session()
    session.apply(lab.events)
    *_, last, drawn = session.runs[-1].tree.branches[0].tokens
    assert (last.steering, drawn.steering) == ([], [0])
    close(again(RecipeBuilder.of_prediction("main", drawn)), expected[0])
    close(again(RecipeBuilder.of_input("main", drawn)), expected[1])

    session = Session()  # This one ends before the drawn token has run.
    session.apply(lab.events[: lab.events.index(result.of(events.TokenChosen)[0]) + 1])
    close(again(RecipeBuilder.of_input("main", session.runs[-1].tree.branches[0].tip)), expected[1])
