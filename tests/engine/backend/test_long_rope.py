"""Under LongRoPE, the logits after a text are those that transformers gives for that text alone."""

import json

import numpy as np
import pytest

from engine.backend.backend import Backend
from engine.backend.recompute_plan import Plan
from engine.models.convert import convert
from engine.protocol import events
from engine.protocol.examination import Recipe
from engine.protocol.points import Edit
from engine.protocol.values import ModelOptions
from tests import tiny_models
from tests.engine.backend.test_paging import assert_close, chunk, forward
from tests.reference import Reference
from tests.support import Engine
from workbench.state.session.session import Session

ORIGINAL = 40
FACTORS = {"short": np.linspace(1, 1.5, 32), "long": np.linspace(1.5, 8, 32)}
X = np.random.default_rng(0).integers(3, 280, 99).tolist()


def saved_with_long_rope(folder):
    tiny_models.save(folder, tiny_models.byte_level(), "phi3", hidden_size=256, head_dim=None, pad_token_id=0)
    convert(folder, plain := folder / "plain.gguf", "tiny", "F32", lambda *_: None)
    config = json.loads((folder / "config.json").read_text())
    config["original_max_position_embeddings"] = ORIGINAL
    config["rope_parameters"] |= {"rope_type": "longrope", "attention_factor": 1.0}
    config["rope_parameters"] |= {f"{kind}_factor": values.tolist() for kind, values in FACTORS.items()}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {f"rope_factors_{kind}.weight": values.astype(np.float32) for kind, values in FACTORS.items()}
    settings = {"rope.scaling.original_context_length": ORIGINAL}
    tiny_models.rewrite(
        plain, path := folder / "long.gguf", "phi3", settings, lambda own: own.update(tensors)
    )
    return path


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return saved_with_long_rope(tmp_path_factory.mktemp("long"))


@pytest.fixture(scope="module")
def reference(path):
    reference = Reference(path.parent)
    short, long = reference.logits(X[:ORIGINAL]), reference.logits(X[: ORIGINAL + 1])
    assert np.abs(short[-1] - long[-2]).max() > 0.1
    return reference


@pytest.fixture
def backend(path):
    yield (backend := Backend(path, ModelOptions(1024, "f32", 1, 0)))
    backend.close()


def after(reference, *texts):
    return np.array([reference.logits(text)[-1] for text in texts])


def test_one_batch_holds_short_and_long_texts(backend, reference):
    rows = forward(
        backend, chunk([1, 2, 3], 0, X[:ORIGINAL], outputs=[39]), chunk([6, 5, 4], 0, X[:41], outputs=[40])
    )
    assert_close(rows, after(reference, X[:ORIGINAL], X[:41]))


def test_a_text_that_grows_long_may_share_pages_with_a_short_one(backend, reference):
    forward(backend, chunk([9, 2, 5], 0, X[:39], outputs=[]))
    for step in range(3):
        growing, short = X[: 40 + step], X[:16] + X[60 : 61 + step]
        rows = forward(
            backend, chunk([9, 2, 5], 39 + step, growing[-1:]), chunk([9, 7], 16 + step, short[-1:])
        )
        assert_close(rows, after(reference, growing, short))


def test_copied_cells_are_computed_again_with_their_steering_and_under_the_mask(backend, reference):
    vectors, visible = {0: np.linspace(-1, 1, 256, dtype=np.float32)}, np.tri(44, dtype=bool)
    visible[8:, 3:8] = False
    edits = (Edit("resid_post", 0, vectors[0].tobytes(), adds=True),)
    forward(backend, chunk([1, 2], 0, X[:20], mask=visible[:20, :20]))
    forward(backend, chunk([1, 2], 20, X[20:30], mask=visible[20:30, :30])._replace(edits=edits))
    backend.copy(2 * 16, 8 * 16, 14)
    rows = forward(backend, chunk([1, 8, 3], 30, X[30:44], mask=visible[30:], outputs=[13]))
    with reference.steered(vectors, slice(20, 30)):
        assert_close(rows, reference.logits(X[:44], None, visible)[-1:])


def test_the_inspector_gives_each_token_the_factors_of_its_own_text(backend, reference):
    plan, wanted = Plan(Recipe("", X[:50], list(range(50)))), [10, 39, 40, 49]
    rows = np.concatenate([logits for _, logits in backend.bench.compute(plan, {}, 50, wanted)])
    assert_close(rows, after(reference, *(X[: index + 1] for index in wanted)))
    for index in (39, 45):
        assert_close(backend.bench.examine(plan, {}, index, None)[1], reference.logits(X[: index + 1])[-1])


def test_the_factors_are_found_in_any_part_of_a_split_file(path, reference, tmp_path):
    tiny_models.rewrite(path, tmp_path / "split.gguf", "phi3", split_max_tensors=8)
    backend = Backend(min(tmp_path.glob("*.gguf")), ModelOptions(256, "f32", 1, 0))
    assert_close(forward(backend, chunk([1], 0, X[:9])), reference.logits(X[:9]))
    backend.close()


def test_contexts_generate_score_and_rewind_across_the_original_length(path, reference):
    with Engine(path, kv_tokens=1024, kv_type="f32", threads=1, gpu_layers=0) as engine:
        result = engine.do(f"""
            ctx = inferlet.Context()
            ctx.extend({X[:37]})
            short = ctx.fork()
            scores = await ctx.score({X[37:44]})
            drawn = (await ctx.generate(6, 0)).ids
            others = [inferlet.Context(), inferlet.Context()]
            others[0].extend({X[:37]} + drawn)
            others[1].extend({X[:35]})
            ctx.rewind(5)
            return scores, drawn, [(await each.score([5]))[0] for each in (short, ctx, *others)]
        """)
    scores, drawn, last = result.value
    assert scores == pytest.approx(
        [reference.logprobs(X[:end])[-1, X[end]] for end in range(37, 44)], abs=1e-3
    )
    assert drawn == reference.greedy(X[:37], 6)
    texts = X[:37], X[:37] + drawn[:1], X[:37] + drawn, X[:35]
    assert last == pytest.approx([reference.logprobs(text)[-1, 5] for text in texts], abs=1e-3)
    reused = [each for each in result.events if isinstance(each, events.PassSubmitted) and each.reused]
    assert len(reused) >= 3  # The rewound context and both new ones find pages with their own factors.
    (session := Session()).apply(result.events)
    assert [token.id for token in session.runs[0].tree.branches[0].tokens[:38]] == texts[1]
