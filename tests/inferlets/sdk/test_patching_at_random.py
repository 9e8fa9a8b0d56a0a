"""Patches, vectors, hiding, steering, rewinds and forks in any order give transformers' numbers."""

import random

import numpy as np
import pytest

from engine.protocol.commands import ReadLogits
from tests.inferlets.sdk.hooked import hooked
from tests.inferlets.sdk.test_inside import X, close, lab, log_softmax  # noqa: F401
from workbench.state.analysis.recipes import RecipeBuilder
from workbench.state.session.session import Session

VECTORS = np.random.default_rng(2).normal(0, 0.5, (2, 256)).round(3)
SITES = [("z", 0, 1), ("z", 1, 3), ("mlp_out", 0, None), ("resid_pre", 1, None), ("resid_post", 1, None)]


class Story:
    """Writes a program, and notes for each token what the manual says it is computed under."""

    def __init__(self, seed, reference):
        self.random, self.reference, self.may_hide = random.Random(seed), reference, seed % 2
        self.lines = [
            f"vectors, ctx, seen = [inferlet.Vector(each) for each in {VECTORS.tolist()}], on([]), []"
        ]
        self.tokens, self.views, self.patches, self.expected = [], [], [], []
        self.hidden, self.steering, self.standing = set(), {}, {}
        self.extend(20)

    def grow(self, tokens):
        self.tokens += tokens
        self.views += [(set(self.hidden), dict(self.steering))] * len(tokens)
        self.patches += [dict(self.standing) for _ in tokens]

    def span(self):
        start = self.random.randrange(len(self.tokens))
        return start, self.random.randint(start + 1, len(self.tokens))

    def extend(self, count=None):
        tokens = self.random.sample(X, count or self.random.randint(1, 20))
        self.lines.append(f"ctx.extend({tokens})")
        self.grow(tokens)

    def vector(self):
        self.lines.append(f"ctx.append(ctx.model.embeddings({(token := self.random.choice(X))}))")
        self.grow([token])

    def generate(self):
        self.lines.append(f"await ctx.generate(2, 0, allowed=[{X[0]}])")
        self.grow([X[0]] * 2)

    def rewind(self):
        length = self.span()[1]
        self.lines.append(f"ctx.rewind({len(self.tokens) - length})")
        del self.tokens[length:], self.views[length:], self.patches[length:]
        self.hidden &= set(range(length))

    def fork(self):
        self.lines.append("ctx, other = ctx.fork(), ctx\nother.patch('z', 0, 7)\nawait other.distribution()")

    def hide(self):
        if self.may_hide:
            start, end = self.span()
            end = min(end, start + 18)
            self.lines += [
                f"ctx.hide({start}, {end})",
                self.random.choice(["", "ctx.compact()", "ctx.drop_hidden()"]),
            ]
            self.hidden |= set(range(start, end))

    def steer(self):
        if self.may_hide:
            layer, which = self.random.randrange(2), self.random.randrange(2)
            self.lines.append(f"ctx.steer({layer}, vectors[{which}])")
            self.steering[layer] = VECTORS[which]

    def patch(self):
        site, length = self.random.choice(SITES), len(self.tokens)
        listed = self.random.choices(range(length), k=3)
        positions = self.random.choice([None, listed, list(range(*self.span()))])
        places = positions or range(length)
        rows = [round(self.random.uniform(-1, 1), 2) for _ in places]
        value = self.random.choice([None, rows[0], rows])
        spelled = f"inferlet.Array({rows})[:, None]" if value is rows else value
        self.lines.append(f"ctx.patch({site[0]!r}, {site[1]}, {spelled}, {positions}, {site[2]})")
        for place, own in zip(places, rows, strict=True):
            self.patches[place][site] = own if value is rows else value
        if positions is None and value is not rows:
            self.standing[site] = value

    def compute(self):
        def change(point, layer, values):
            for row, (_, steering), patches in zip(values, self.views, self.patches, strict=True):
                row += steering.get(layer, 0) if point == "resid_post" else 0
                for (*place, head), value in patches.items():
                    if place == [point, layer] and value is not None:
                        row[head] = value

        visible = np.tri(len(self.tokens), dtype=bool)
        for index, (hidden, _) in enumerate(self.views):
            visible[index, list(hidden)] = False
        with hooked(self.reference, change) as seen:
            weights = self.reference.attention(self.tokens, None, visible)
        return {point: np.array(layers) for point, layers in seen.items()} | {
            "pattern": weights.swapaxes(1, 2)
        }

    def read(self):
        point, (start, end) = self.random.choice(["resid_post", "z", "pattern"]), self.span()
        self.lines.append(f"seen.append((await ctx.read({point!r}, -1, slice({start}, {end}))).tolist())")
        expected = self.compute()[point][-1, start:end]
        self.expected.append(expected.swapaxes(0, 1) if point == "pattern" else expected)

    def predict(self):
        self.extend(1)
        self.lines.append("seen.append(await all_of(await ctx.logits()))")
        self.expected.append(log_softmax(self.reference.head(self.compute()["resid_post"][-1, -1])))


STEPS = ["extend", "vector", "generate", "rewind", "fork", "hide", "steer", "read", "predict", *["patch"] * 3]


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(n, marks=pytest.mark.slow) for n in range(10, 60))]
)
def test_reads_predictions_and_recipes_follow_from_what_the_program_did(lab, seed):  # noqa: F811
    story = Story(seed, lab.reference)
    for step in [*story.random.choices(STEPS, k=24), "read", "predict"]:
        getattr(story, step)()
    loaded = [event for event in lab.events if event.run is None]
    result = lab.go("\n".join([*story.lines, "ctx.append(5)\nreturn seen"]))
    for ours, expected in zip(result.value, story.expected, strict=True):
        close(ours, expected, 2e-3 * max(np.abs(expected).max(), 1))
    assert lab.pages_used == 0

    session = Session()
    session.apply([*loaded, *result.events])
    tip = session.runs[-1].tree.branches[-1].tip
    builder = RecipeBuilder.of_input("main", tip.previous)
    again = np.frombuffer(lab.ask(ReadLogits(builder.recipe, builder.input)), np.float32)
    close(log_softmax(again.copy()), story.expected[-1], 5e-3)
    marked, token = [], tip.previous
    while token:
        marked.insert(0, {(each.patch.point, each.patch.layer, each.patch.head) for each in token.patches})
        token = token.previous
    assert marked == [{site for site, value in own.items() if value is not None} for own in story.patches]
