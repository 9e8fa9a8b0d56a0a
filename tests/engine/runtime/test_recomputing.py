"""Passes are computed again from events alone, with their masks, positions, adapters and embeddings."""

import numpy as np
import pytest
import safetensors.numpy

from engine.protocol import events
from engine.protocol.commands import ReadAdapter, ReadAttention, ReadLens, ReadLogits, Score
from engine.protocol.errors import EngineError
from engine.protocol.examination import Recipe
from tests.engine.api.pie.support import CURRENT, FORMER, Guest, run_lengths
from tests.support import EXACT_MODEL, MODEL, Engine
from workbench.client.programs import examples, read_program
from workbench.state.analysis.recipes import RecipeBuilder, Unrepeatable
from workbench.state.session.session import Session
from workbench.state.tokens.branches import Write

pytestmark = pytest.mark.inspector

NAME = "SmolLM2-135M-Instruct"


def viewed(*results):
    session = Session()
    for result in results:
        assert result.failure is None, result.failure.traceback or result.failure.message
        session.apply(result.events)
    return session.runs[-1]


def logits(engine, reckoning):
    return np.frombuffer(engine.ask(ReadLogits(reckoning.recipe, reckoning.input)), np.float32)


def attention(engine, recipe, index):
    found = engine.ask(ReadAttention(recipe, index))
    return found.inputs, np.frombuffer(found.weights, np.float32).reshape(len(found.layers), found.heads, -1)


def assert_repeats(engine, run, most=6):
    """The run's own distributions came by another road: its pages, its masks and its batches."""
    readings = {
        token.following.source: token.following.distribution
        for branch in run.tree.branches
        for token in branch.tokens
        if token.following
    }
    assert readings
    for source in [*readings][:: -max(len(readings) // most, 1)]:
        row = logits(engine, RecipeBuilder(NAME, source, []))
        recorded = readings[source]
        assert row[recorded.ids] == pytest.approx(np.log(recorded.probs) + recorded.log_total, abs=2e-3)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("beam_search", "--max-tokens 5"),
        ("attention_sink", "--max-tokens 70 --window 32"),
        ("sliding_window", "--max-tokens 70 --window 32"),
        ("hierarchical_mask", ""),
        ("jacobi", "--max-tokens 12"),
        ("ngram_speculation", "--max-tokens 24"),
        ("score_candidates", ""),
    ],
)
def test_the_examples_distributions_come_out_again(engine, name, arguments):
    assert_repeats(engine, viewed(engine.run(read_program(examples()[name]), *arguments.split())))


def test_a_context_that_another_run_computed_with_hidden_text(engine, reference, x):
    exporter = engine.do(f"""
        ctx = inferlet.Context()
        ctx.extend({x[:8]})
        ctx.hide(2, 5)
        ctx.extend({x[8:12]})
        ctx.export("recomputed")
    """)
    importer = engine.do(f"""
        ctx = inferlet.Context.from_export("recomputed")
        inferlet.release("recomputed")
        ctx.extend({x[12:14]})
        await ctx.distribution()
        ctx.extend({x[14:16]})  # these never run
    """)
    visible = np.tri(16, dtype=bool)
    visible[8:, 2:5] = False
    expected, tokens = (
        reference.logits(x[:16], None, visible),
        viewed(exporter, importer).tree.branches[0].tokens,
    )
    for index in (3, 10, 13, 15):
        assert logits(engine, RecipeBuilder.of_input(NAME, tokens[index])) == pytest.approx(
            expected[index], abs=1e-3
        )
    with pytest.raises(Unrepeatable, match="no longer keeps"):
        RecipeBuilder.of_input(NAME, viewed(importer).tree.branches[0].tokens[13])


def test_an_adapter_is_as_it_was_then_though_it_has_been_trained_since(engine, reference, x):
    result = engine.do(f"""
        adapter = inferlet.Adapter(rank=2, alpha=8, population=2, sigma=0.05)
        for step in range(3):
            ctx = inferlet.Context()
            ctx.extend({x[:3]})
            ctx.use_adapter(adapter, 7 * (step != 1))
            ctx.extend({x[3:6]})
            await ctx.generate(2, temperature=0)
            adapter.update([1, 2], [step, 1])
        ctx = inferlet.Context()
        ctx.use_adapter(adapter)
        ctx.extend({x[:6]})
        await ctx.distribution()
        inferlet.send_blob(await adapter.save())
        adapter.update([1, 2], [0, 1])
    """)
    run = viewed(result)
    assert_repeats(engine, run)
    reckoning = RecipeBuilder.of_input(NAME, run.tree.branches[-1].tokens[-1])
    saved = safetensors.numpy.load(result.of(events.BlobSent)[0].data)
    with reference.adapted(saved, 4):
        expected = reference.attention(x[:6])[:, :, -1]
    assert np.abs(expected - reference.attention(x[:6])[:, :, -1]).max() > 0.01
    assert np.abs(attention(engine, reckoning.recipe, 5)[1] - expected).max() < 1e-4
    kept = safetensors.numpy.load(engine.ask(ReadAdapter(NAME, reckoning.adapter[0])))
    assert np.array_equal(kept["qkv_up_weight.3"], saved["qkv_up_weight.3"])


def test_embeddings_are_made_again_from_the_passes_that_gave_them(engine, x):
    run = viewed(
        engine.do(f"""
        queue, pages, (one, two) = inferlet.Queue(), inferlet.Page.allocate(1), inferlet.Embedding.allocate(2)
        queue.forward({x[20:25]}, hidden={{2: one}})
        queue.forward([{x[0]}, one, {x[1]}], pages, hidden={{-1: two}}, distributions=[-1])
        await queue.forward([two, {x[2]}], pages, 3, distributions=[0, 1])
    """)
    )
    assert_repeats(engine, run)


@pytest.mark.parametrize("seed", range(4))
def test_random_masks_and_positions_over_pages_that_are_listed_in_any_order(engine, reference, x, seed):
    """Each pass fills one page, and lists some of the earlier ones before it."""
    random, count = np.random.default_rng(seed), 80
    positions, visible, passes = random.integers(0, 99, count).tolist(), np.eye(count, dtype=bool), []
    for page in range(5):
        pages = [*random.permutation(page)[: random.integers(page // 2, page + 1)].tolist(), page]
        slots = (16 * np.array(pages)[:, None] + np.arange(16)).ravel()
        mask = np.tri(len(slots), dtype=bool) & (
            random.random((len(slots),) * 2) < random.choice([0.5, 0.98, 1])
        )
        np.fill_diagonal(mask, True)
        visible[np.ix_(slots[-16:], slots)] = mask[-16:]
        passes.append((pages, run_lengths(mask, len(slots) - 16)))
    script = """
        own = allocate(PAGE, 5)
        for n, (pages, mask) in enumerate(passes):
            part = slice(16 * n, 16 * n + 16)
            tops(ask(q, x[part], [own[page] for page in pages], 16 * len(pages) - 16, at[part], mask))
    """
    run = viewed(Guest(engine, CURRENT).run(script, x=x[:count], at=positions, passes=passes))
    expected = reference.logits(x[:count], positions, visible)
    for index in (79, 70, 37):
        reckoning = RecipeBuilder(NAME, Write(run.passes[index // 16].trace, index % 16), [])
        assert logits(engine, reckoning) == pytest.approx(expected[index], abs=1e-3)


def test_inputs_that_see_later_ones_and_slots_that_were_copied(engine, reference, x):
    positions = [*range(6), 6, 7, 7, 3, 8]
    script = """
        allocate.allocate_kv_pages(q, [0, 1])
        by_position(q, [0], 6, x[:6], at[:6], 0)
        by_position(q, [0], 11, x[6:11], at[6:], 5)
        allocate.copy_kv_page(q, 0, 1, 0, 0, 2)
        allocate.copy_kv_page(q, 0, 1, 7, 2, 3)
        by_position(q, [1], 6, x[11:12], [9], 1)
    """
    run = viewed(Guest(engine, FORMER).run(script, x=x, at=positions))
    assert_repeats(engine, run)
    visible = np.array(positions)[None, :] <= np.array(positions)[:, None]
    visible[:6, 6:] = False
    reckoning = RecipeBuilder(NAME, Write(run.passes[1].trace, 1), [])
    seen, weights = attention(engine, reckoning.recipe, reckoning.input)
    assert seen == visible[7].nonzero()[0].tolist()
    assert np.abs(weights - reference.attention(x[:11], positions, visible)[:, :, 7, seen]).max() < 1e-4


@pytest.mark.parametrize(
    ("kv_type", "tolerance", "dense"), [("f32", 1e-4, True), ("f16", 0.02, False), ("q8_0", 0.25, False)]
)
def test_attention_and_the_lens_on_other_pools(
    exact_gguf, reference, x, monkeypatch, kv_type, tolerance, dense
):
    if dense:
        monkeypatch.setenv("LLAMA_KV_ROWS_DISABLE", "1")
    recipe = Recipe(NAME, x[:70], list(range(70)))
    with Engine(EXACT_MODEL, kv_type=kv_type, kv_tokens=80) as engine:
        assert (
            np.abs(attention(engine, recipe, 66)[1] - reference.attention(x[:67])[:, :, -1]).max() < tolerance
        )
        layers = engine.ask(ReadLens(recipe, 66, x[67]))
        expected = np.exp(reference.lens(x[:67])[:, x[67]])
        assert np.exp([layer.logprob for layer in layers]) == pytest.approx(expected, abs=10 * tolerance)
        with pytest.raises(EngineError, match="takes 81 tokens, and the KV pool holds 80"):
            engine.ask(ReadLogits(Recipe(NAME, x[:81], list(range(81))), 0))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model": "other"}, "other is not loaded"),
        ({"tokens": [1, 10**6]}, "not in the vocabulary"),
        ({"tokens": [1, 2**40]}, "cannot compute this again"),
        ({"positions": [0, -1]}, "outside this model's range"),
        ({"positions": [0]}, "a position for each"),
        ({"tokens": [1], "positions": [0]}, "no such input"),
        ({"tokens": [1, -1]}, "needs an earlier input"),
        ({"flips": [(1, [0, 9])]}, "rising pairs"),
        ({"flips": [(1, [0, 2])]}, "sees nothing"),
        ({"adapters": [(0, (5, 0))]}, "adapter that this token was computed with is gone"),
    ],
)
def test_a_senseless_recipe_is_refused_and_the_next_works(engine, reference, changes, reason):
    sound = {"model": NAME, "tokens": [1, 2], "positions": [0, 1]}
    with pytest.raises(EngineError, match=reason):
        engine.ask(Score(Recipe(**sound | changes), [(1, 5)]))
    (choice,) = engine.ask(Score(Recipe(**sound), [(1, 5)]))
    assert choice.logprob == pytest.approx(reference.logprobs([1, 2])[1, 5], abs=1e-3)


def test_quantized_weights_give_the_same_again_on_both_sides_of_a_long_prompt(quantized_gguf, x):
    """The prompt and the decodes after it use two kernels, which differ by several points at Q8_0."""
    with Engine(MODEL) as engine:
        engine.do(
            f"ctx = inferlet.Context()\nctx.extend({x[:330]})\nawait ctx.generate(70, 0, logit_bias={{2: -99}})"
        )
        (session := Session()).apply(engine.events)
        for token in session.runs[0].tree.branches[0].tokens[330::23]:
            row, recorded = logits(engine, RecipeBuilder.of_prediction(NAME, token)), token.distribution
            assert np.exp(row[recorded.ids] - recorded.log_total) == pytest.approx(recorded.probs, abs=1e-3)
