"""Hiding, dropping, scoring, exporting and drafting, against transformers."""

import random

import numpy as np
import pytest

from engine.protocol import events
from tests.engine.api.pie.support import assert_tops, matches

TOP = "async def top(ctx):\n    found = await ctx.distribution()\n    return found.ids, found.probs\nctx = inferlet.Context()\n"


def test_a_token_sees_what_was_visible_when_it_was_added_and_a_prediction_what_is_now(engine, reference, x):
    result = engine.do(
        f"x = {x}\n{TOP}"
        "ctx.extend(x[:20])\nctx.hide(4, 12)\nctx.extend(x[20:30])\nctx.reveal(4, 6)\nctx.extend(x[30:40])\n"
        "first = await top(ctx)\nctx.reveal()\nreturn first, await top(ctx), await top(ctx), ctx.tokens == x[:40]"
    )
    first, revealed, again, kept = result.value
    visible = np.tri(40, dtype=bool)
    visible[20:, 6:12] = visible[20:30, 4:6] = False
    assert matches(first, reference.logits(x[:40], None, visible)[-1])
    visible[39] = True
    assert matches(revealed, reference.logits(x[:40], None, visible)[-1])
    assert (again, kept) == (revealed, True)
    assert [len(event.tokens) for event in result.of(events.PassSubmitted)] == [40, 1]
    changes = [(event.start, event.end, event.hidden) for event in result.of(events.VisibilityChanged)]
    assert changes == [(4, 12, True), (4, 6, False), (6, 12, False)]


class Mirror:
    """Makes up a program on one context, and keeps the mask that the manual promises."""

    def __init__(self, seed, text):
        self.random, self.text = random.Random(seed), iter(text)
        self.lines, self.tokens, self.sees, self.hidden, self.expected = [], [], [], set(), []
        self.settled = set()  # hidden for good, since their pages may have been dropped
        self.extend()
        for _ in range(24):
            self.random.choice(
                [
                    self.extend,
                    self.extend,
                    self.hide,
                    self.hide,
                    self.reveal,
                    self.drop,
                    self.rewind,
                    self.fork,
                    self.ask,
                ]
            )()
        self.ask()

    def extend(self):
        new = [next(self.text) for _ in range(self.random.choice([1, 3, 16, 23]))]
        for token in new:
            self.tokens.append(token)
            self.sees.append(set(range(len(self.tokens))) - self.hidden)
        self.lines.append(f"ctx.extend({new})")

    def hide(self):
        start, end = sorted(self.random.choices(range(len(self.tokens) + 1), k=2))
        self.hidden |= set(range(start, end))
        self.lines.append(f"ctx.hide({start}, {end})")

    def reveal(self):
        start = self.random.randint(max(self.settled, default=-1) + 1, len(self.tokens))
        self.hidden -= set(range(start, len(self.tokens)))
        self.lines.append(f"ctx.reveal({start})")

    def drop(self):
        self.settled |= self.hidden
        self.lines.append(self.random.choice(["ctx.drop_hidden()", "ctx.compact()"]))

    def rewind(self):
        length = max(len(self.tokens) - self.random.choice([1, 5, 17]), 1)
        self.lines.append(f"ctx.rewind({len(self.tokens) - length})")
        del self.tokens[length:], self.sees[length:]
        self.hidden, self.settled = self.hidden & set(range(length)), self.settled & set(range(length))

    def fork(self):
        self.lines.append(
            self.random.choice(
                [
                    "ctx, parent = ctx.fork(), ctx",
                    "ctx.export('m'); ctx = inferlet.Context.from_export('m'); inferlet.release('m')",
                ]
            )
        )

    def ask(self):
        last = len(self.tokens) - 1
        sees = [*self.sees[:last], set(range(last)) - self.hidden | {last}]
        self.expected.append(
            (self.tokens[:], np.array([[slot in seen for slot in range(last + 1)] for seen in sees]))
        )
        self.lines.append("tops.append(await top(ctx))")


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_of_hiding_dropping_rewinding_and_forking(engine, reference, x, seed):
    mirror = Mirror(seed, x)
    tops = engine.do(TOP + "\n".join(["tops = []", *mirror.lines, "return tops"])).value
    assert_tops(tops, [reference.logits(tokens, None, visible)[-1] for tokens, visible in mirror.expected])
    assert engine.pages_used == 0


def test_dropping_gives_back_whole_hidden_pages_and_they_cannot_be_revealed(do, x):
    assert do(
        """
        ctx = inferlet.Context()
        ctx.extend(x[:70])
        ctx.hide(10, -5)
        counts = ctx.drop_hidden(), ctx.drop_hidden()
        ctx.reveal(10, 16)
        try:
            ctx.reveal(10, 17)
        except ValueError as error:
            return counts, len(ctx.tokens), str(error)
        """,
        x=x,
    ) == [[3, 0], 70, "some of tokens 10 to 17 have been dropped"]


def test_score_takes_one_pass_and_leaves_the_context_as_it_was(engine, reference, x):
    result = engine.do(f"""
        ctx = inferlet.Context()
        ctx.user("Capital of France?")
        before = ctx.tokens
        chat = await ctx.score("It is Paris.")
        raw = inferlet.Context()
        raw.extend({x[:5]})
        await raw.distribution()
        return chat, ctx.tokens == before, await asyncio.gather(raw.score({x[5:305]}), raw.score(""))
    """)
    chat, unchanged, (long, empty) = result.value
    prompt, answer = (
        reference.chat(("user", "Capital of France?"), prompt=True),
        reference.encode("It is Paris."),
    )
    assert chat == pytest.approx(
        reference.logprobs(prompt + answer)[range(len(prompt) - 1, len(prompt + answer) - 1), answer],
        abs=1e-3,
    )
    assert long == pytest.approx(reference.logprobs(x[:305])[range(4, 304), x[5:305]], abs=1e-3)
    assert (unchanged, empty) == (True, [])
    assert [len(event.tokens) for event in result.of(events.PassSubmitted)[2:]] == [5, 299]


def test_an_exported_chat_goes_on_in_later_runs_which_do_not_disturb_each_other(engine, reference):
    engine.do(
        "ctx = inferlet.Context()\nctx.system('Be brief.')\nctx.user('Hi!')\nctx.export('chat')\nctx.fill('spoiled')\nawait ctx.generate(2)"
    )
    prompt = reference.chat(("system", "Be brief."), ("user", "Hi!"), prompt=True)
    for temperature in (5, 0):
        result = engine.do(
            f"ctx = inferlet.Context.from_export('chat')\nawait ctx.generate(3, {temperature})\nreturn ctx.tokens, inferlet.exports()"
        )
    assert result.value == [prompt + reference.greedy(prompt, 3), {"chat": 1}]
    assert result.of(events.PassSubmitted)[0].cached == len(
        reference.chat(("system", "Be brief."), ("user", "Hi!"))
    )
    assert (
        "no export of pages is called 'chat'"
        in engine.do("inferlet.release('chat')\ninferlet.Context.from_export('chat')").failure.message
    )
    assert engine.pages_used == 0


@pytest.mark.parametrize("temperature", [0, 0.9])
def test_a_tree_of_drafts_saves_passes_and_changes_no_token(engine, reference, temperature):
    result = engine.do(f"""
        ctx = inferlet.Context()
        ctx.fill("The old mill stood by the river, and")
        start, options = len(ctx.tokens), dict(max_tokens=30, temperature={temperature}, seed=4)
        plain = await ctx.fork().generate(**options)
        class Oracle:
            reviews = []
            async def draft(self, tokens):
                right = plain.ids[len(tokens) - start :][:5]
                rivals = [[*right[:2], 7, 8], [9], right]  # the truth is now the first branch, now the last
                return rivals if len(self.reviews) % 2 else rivals[::-1]
            def review(self, accepted, predictions):
                self.reviews.append((accepted, predictions))
        inferlet.send("drafting")
        drafted = await ctx.generate(**options, drafter=Oracle())
        top = await ctx.distribution()
        return plain.ids, drafted.ids, plain.logprobs, drafted.logprobs, Oracle.reviews[0], ctx.tokens, (top.ids, top.probs)
    """)
    plain, drafted, logprobs, drafted_logprobs, (accepted, predictions), tokens, top = result.value
    assert (drafted, accepted, len(drafted)) == (plain, plain[:6], 30)
    assert drafted_logprobs == pytest.approx(logprobs, abs=1e-3)
    assert (
        len(
            [
                event
                for event in result.of(events.PassSubmitted)
                if event.seq > result.of(events.MessageSent)[0].seq
            ]
        )
        == 6
    )
    assert predictions[2] == reference.logits([*tokens[:-28], 7, 8])[-4:].argmax(-1).tolist()
    assert matches(top, reference.logits(tokens)[-1])


def test_accepted_drafts_end_at_a_stop_string_and_cancelling_gives_their_pages_back(engine):
    result = engine.do("""
        ctx = inferlet.Context()
        ctx.fill("a, b, c, d,")
        guess = lambda _: [ctx.model.tokenize(" e, f, g, h, i, j")]
        text = await ctx.generate(temperature=0, stop=", h", drafter=guess)
        task = asyncio.create_task(ctx.generate(drafter=lambda _: [[5] * 200]))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        inferlet.send("cancelled")
        return text, ctx.model.detokenize(ctx.tokens), await ctx.generate(2, 0)
    """)
    assert result.value == [" e, f, g", "a, b, c, d, e, f, g", ", h"]
    used = [
        event.used
        for event in result.of(events.PagesChanged)
        if event.seq < result.of(events.MessageSent)[0].seq
    ]
    assert used[-2:] == [14, 1]


def test_a_contexts_priority_orders_its_passes(engine, x):
    result = engine.do(f"""
        async def ask(priority):
            ctx = inferlet.Context()
            ctx.priority = priority
            ctx.extend([next(firsts), *{x[:255]}])  # No prompt can reuse another.
            await ctx.fork().distribution()
            return order.append(ctx.priority)
        order, firsts = [], iter(range(100, 104))
        await asyncio.gather(*map(ask, ["high", "low", "normal", "high"]))  # the first keeps the model busy
        return order
    """)
    assert result.value == ["high", "high", "normal", "low"]


def test_hidden_text_stays_hidden_when_its_turn_is_closed(engine, reference):
    (tokens, start, end), top = engine.do(
        TOP
        + 'ctx.user("Tell me a fact.")\nctx.fill("Note: ")\nstart = len(ctx.tokens)\nctx.fill("The door is purple.")\n'
        'end = len(ctx.tokens)\nctx.hide(start)\nctx.user("Its colour?")\nfound = await top(ctx)\nreturn (ctx.tokens, start, end), found'
    ).value
    visible = np.tri(len(tokens), dtype=bool)
    visible[end:, start:end] = False
    assert matches(top, reference.logits(tokens, None, visible)[-1])


def test_drafts_that_do_not_fit_the_pool_are_left_out(do):
    assert do("""
        held, ctx = inferlet.Page.allocate(254), inferlet.Context()
        ctx.fill("The capital of France is")
        return [await ctx.generate(2, 0, drafter=lambda _: [[token] for token in range(100, 200)])]
    """) == [" Paris."]


def test_score_waits_for_pages_without_stopping_other_tasks(do):
    assert (
        do("""
        held, ctx = inferlet.Page.allocate(255), inferlet.Context()
        ctx.fill(" a" * 20)
        async def free():
            await inferlet.Queue().forward([1], held[:1])
            held.clear()
        return len((await asyncio.gather(ctx.score(" a b"), free()))[0])
    """)
        == 2
    )
