"""Every point of each family, read and patched, against transformers' hooks."""

import contextlib

import numpy as np
import pytest

from engine.backend.backend import Backend
from engine.backend.native.graph import PagedGraph
from engine.backend.recompute_plan import Plan
from engine.models.convert import convert
from engine.models.fetch_and_convert import prepare
from engine.protocol.examination import Recipe
from engine.protocol.points import POINTS, Edit
from engine.protocol.values import ModelOptions
from engine.scheduler.work import EMBEDDED, Batch, LogitRow, Pass, Read, Vector
from tests import tiny_families, tiny_models
from tests.engine.backend.hooks import Hooks
from tests.engine.backend.test_architectures import FAMILIES, IDS, X, placed, tolerance_of
from tests.engine.backend.test_paging import assert_close, chunk, forward
from tests.engine.models import test_llama_converter as converter
from tests.reference import Reference

TEXT = X[:21]
OWN = ["llama", "qwen3_moe", "gemma2", "gemma3_text", "phi3", "gpt2"]
CACHED = ["qwen3_5_text", "gemma4_text", "gpt_oss", "olmo3", "lfm2", "granitemoehybrid", "nemotron_h"]
MORE = {name: converter.MORE_FAMILIES[name] for name in ("gpt_neox", "cohere", "granite", "deepseek_v3")}
MORE["stablelm"] = converter.MORE_FAMILIES["stablelm"]


class Lab:
    def __init__(self, folder, path, tolerance):
        self.path, self.reference, self.tolerance = path, Reference(folder), tolerance
        self.hooks = Hooks(self.reference)

    def open(self, kv_type="f32"):
        return contextlib.closing(Backend(self.path, ModelOptions(1024, kv_type, 1, 0)))

    def close_to(self, ours, expected):
        assert_close(ours, expected, self.tolerance * max(np.abs(expected).max(), 1))


@pytest.fixture(scope="module")
def labs(tmp_path_factory):
    made, root = {}, tmp_path_factory.mktemp("points")

    def lab_of(family):
        if family not in made:
            folder, path = root / family, root / f"{family}.gguf"
            if family in OWN:
                make_tokenizer, config = FAMILIES[family]
                tiny_models.save(folder, make_tokenizer(), family, **IDS, **config)
                convert(folder, path, "tiny", "F32", lambda *_: None)
            elif family in CACHED:
                folder, path = tiny_families.saved(family)
            elif not path.exists():
                converter.converted_together(root, MORE)
            made[family] = Lab(folder, path, tolerance_of("gpt2" if family == "gpt_neox" else family))
        return made[family]

    return lab_of


@pytest.fixture(params=[*OWN, *CACHED, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE)])
def lab(request, labs):
    return labs(request.param)


def only(*families):
    return pytest.mark.parametrize("lab", families, indirect=True)


def edit(point, layer, values, positions=None, heads=None, adds=False):
    return Edit(point, layer, np.asarray(values, np.float32).tobytes(), positions, heads, adds)


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def reads_of(backend, positions, keys=None):
    """Returns a read for each site of the model."""
    return {
        (point, layer): Read(point, [layer], positions, shape, keys=keys or len(TEXT))
        for point, layers in backend.points.items()
        for layer, shape in layers.items()
    }


def check_reads(lab, reads, expected):
    for site, read in reads.items():
        assert read.filled.all(), site
        if site[0] == "pattern":
            lab.close_to(read.values[0], expected[site][:, read.positions])
        else:
            lab.close_to(read.values[0].reshape(len(read.positions), -1), expected[site][read.positions])


def table_of(lab):
    """Returns the vectors that stand for the tokens. Gemma 2 scales every input, and Gemma 3 only tokens."""
    table, config = lab.reference.model.get_input_embeddings(), lab.reference.model.config
    scale = config.hidden_size**0.5 if config.model_type == "gemma3_text" else 1
    return table.weight.detach().numpy() * scale


def run_in_chunks(backend, inputs, size):
    work = Pass(0, inputs, [LogitRow(0) for _ in inputs.outputs], owner=0, queue=0)
    rows = list(work.rows)
    while work.remaining:
        part, own = work.advance(work.fit(size))
        assert not backend.run(Batch(chunks=[part], rows=[own])).errors
    return np.array([row.values for row in rows])


def test_every_point_is_found_and_read_at_all_positions_of_a_pass_that_is_cut_into_chunks(lab):
    logits, expected = lab.hooks.run(TEXT)
    with lab.open() as backend:
        reads = reads_of(backend, range(len(TEXT)))
        assert set(reads) == set(expected)
        inputs = chunk([5, 3], 0, TEXT, outputs=[10, 20])._replace(reads=tuple(reads.values()))
        lab.close_to(run_in_chunks(backend, inputs, 8), logits[[10, 20]])
    check_reads(lab, reads, expected)


def test_contexts_with_a_patch_at_each_point_share_a_batch(lab):
    with lab.open() as backend:
        patches = [()]
        for point in (point for point in backend.points if point != "pattern"):
            first, *_, last = [*backend.points[point].items()] * 2
            heads = (3, 1) if point == "z" else None
            sizes = [2 * shape[1] if heads else shape[0] for _, shape in (first, last)]
            patches.append((edit(point, first[0], noise(2, sizes[0]), (17, 4), heads),))
            patches.append((edit(point, last[0], noise(sizes[1]), None, heads),))
        chunks, reads = [], []
        for index, edits in enumerate(patches):
            reads.append(reads_of(backend, [20, 4, 17, 4]))
            own = chunk([2 * index + 1, 2 * index + 2], 0, TEXT, outputs=[20])
            chunks.append(own._replace(edits=edits, reads=tuple(reads[-1].values())))
        rows = np.concatenate([forward(backend, *chunks[low : low + 4]) for low in range(0, len(chunks), 4)])
    for edits, row, own in zip(patches, rows, reads, strict=True):
        logits, expected = lab.hooks.run(TEXT, edits)
        lab.close_to(row, logits[-1])
        check_reads(lab, own, expected)
        assert not edits or np.abs(row - rows[0]).max() > 0.01, edits[0].point


@only("gemma2")
@pytest.mark.parametrize("place", ["dense fallback", "device", "partly on a device"])
def test_reads_and_patches_on_a_device_and_without_row_lists(lab, place, request, monkeypatch):
    edits = edit("z", 0, 0, (3, 20), (1,)), edit("resid_post", 1, noise(128), adds=True)
    edits += edit("mlp_out", 2, noise(128), (7, 20)), edit("resid_pre", 0, noise(128), (1,))
    logits, expected = lab.hooks.run(TEXT, edits)
    request.param = place
    for backend in placed(request, lab.path, monkeypatch):
        reads = reads_of(backend, range(len(TEXT)))
        inputs = chunk([40, 3], 0, TEXT, outputs=[20])._replace(edits=edits, reads=tuple(reads.values()))
        lab.close_to(run_in_chunks(backend, inputs, 20), logits[20:])
        lab.close_to(backend.embeddings([7])[0], table_of(lab)[7])
    check_reads(lab, reads, expected)


@only("gemma2")
def test_a_pattern_follows_the_mask_and_has_the_heads_and_columns_that_were_asked_for(lab):
    visible = np.tri(70, dtype=bool)
    visible[60:, 55:58] = False
    expected = lab.reference.attention(X[:70], None, visible)
    read = Read("pattern", [2, 0], [69, 3, 61], (4,), [3, 0, 3], keys=140, columns=np.arange(70) * 2)
    with lab.open() as backend:
        forward(backend, chunk([9, 2, 5, 1, 7], 0, X[:70], mask=visible, outputs=[])._replace(reads=(read,)))
    lab.close_to(read.values[..., ::2], expected[np.ix_([2, 0], [3, 0, 3], [69, 3, 61])])
    assert not read.values[..., 1::2].any()
    assert not read.values[:, :, 2, 110:116].any()


@only("llama")
def test_a_quantized_pool_gives_the_heads_outputs_without_its_rotation(lab):
    expected = lab.hooks.run(TEXT)[1]
    with lab.open("q8_0") as backend:
        reads = reads_of(backend, range(len(TEXT)))
        forward(backend, chunk([1, 2], 0, TEXT)._replace(reads=tuple(reads.values())))
    z = expected["z", 0]
    assert_close(reads["z", 0].values.reshape(z.shape), z, 0.05 * np.abs(z).max())
    assert_close(reads["pattern", 0].values[0], expected["pattern", 0], 0.05)


@only("gemma2", "qwen3_5_text")
def test_reading_and_the_patches_of_others_change_no_bit(lab):
    with lab.open() as backend:
        ours, theirs = chunk([1, 2], 0, TEXT), chunk([3, 4], 0, X[30:51])
        plain = forward(backend, ours, theirs)
        edits = [edit(point, 1, 0.5) for point in POINTS if point != "pattern"]
        reading = ours._replace(reads=tuple(reads_of(backend, range(len(TEXT))).values()))
        mixed = forward(backend, reading, theirs._replace(edits=tuple(edits)))
    assert mixed[:21].tobytes() == plain[:21].tobytes()
    assert np.abs(mixed[21:] - plain[21:]).max() > 0.1


@only("llama")
def test_a_replacement_is_exact_after_a_huge_value_and_wins_over_an_addition(lab):
    small, added = noise(256) * 1e-9, noise(256)
    edits = [
        edit("resid_post", 0, 3e37, (2,)),
        edit("resid_pre", 1, 7, (2,)),
        edit("resid_pre", 1, small, (2,)),
    ]
    edits += [edit("resid_pre", 1, added, adds=True)]
    before, after = (Read(*site, [2, 3], (256,)) for site in (("resid_post", [0]), ("resid_pre", [1])))
    with lab.open() as backend:
        forward(backend, chunk([1], 0, X[:5])._replace(edits=tuple(edits), reads=(before, after)))
    assert (before.values[0, 0] == np.float32(3e37)).all()
    assert (after.values[0, 0] == np.float32(small)).all()
    assert (after.values[0, 1] == before.values[0, 1] + np.float32(added)).all()


@only("llama", "qwen3_5_text")
@pytest.mark.parametrize("last", [False, True])
def test_a_patch_that_overflows_fails_alone_and_leaves_the_pool_clean(lab, last, monkeypatch):
    monkeypatch.setenv("LLAMA_KV_ROWS_DISABLE", "1")  # Attention then runs over the cells of others too.
    with lab.open() as backend:
        huge = edit("mlp_act", backend.layers - 1 if last else 0, 3e38)
        chunks = [chunk([1, 3], 0, TEXT)._replace(edits=(huge,)), chunk([2, 4], 0, TEXT)]
        rows = [[LogitRow(0) for _ in TEXT] for _ in chunks]
        errors = backend.run(Batch(chunks=chunks, rows=rows)).errors
        later = forward(backend, chunk([2, 4, 5, 6, 7, 8], 21, X[21:90]))
    assert list(errors) == [0]
    assert "overflow" in str(errors[0])
    lab.close_to(np.array([*(row.values for row in rows[1]), *later]), lab.reference.logits(X[:90]))


@only("llama")
def test_decode_steps_keep_their_graph_and_a_spent_patch_costs_nothing(lab, monkeypatch):
    builds, rewire = [], PagedGraph._rewire
    patches = [(edit("z", 0, 0, None, (1,)),), (edit("mlp_out", 1, 1),), (edit("resid_mid", 0, 1, (0,)),)]
    with lab.open() as backend:
        monkeypatch.setattr(
            PagedGraph, "_rewire", lambda *all: builds.append(list(all[-1].taps)) or rewire(*all)
        )
        for step in range(6):
            chunks = [chunk([n + 1], step, [X[step]])._replace(edits=each) for n, each in enumerate(patches)]
            rows = forward(backend, *chunks)
    assert builds == [[("z", 0), ("resid_mid", 0), ("mlp_out", 1)], [("z", 0), ("mlp_out", 1)]]
    lab.close_to(rows, np.array([lab.hooks.run(X[:6], each)[0][-1] for each in patches]))


@only("qwen3_5_text")
def test_a_hybrid_repeats_its_patches_when_it_rebuilds_a_state(lab):
    edits = (edit("attn_out", 0, noise(2, 128), (3, 11)),)
    with lab.open() as backend:
        forward(backend, chunk([1, 2], 0, TEXT)._replace(edits=edits))
        rows = forward(backend, chunk([1], 13, X[40:42]))
    lab.close_to(rows, lab.hooks.run(X[:13] + X[40:42], edits)[0][13:])


@only("llama", "gemma2", "gemma3_text", "gpt2", "granitemoehybrid")
def test_a_tokens_embedding_is_transformers_and_gives_the_tokens_own_logits(lab):
    with lab.open() as backend:
        whole = backend.embeddings(None)
        lab.close_to(whole, table_of(lab))
        assert (backend.embeddings(TEXT) == whole[TEXT]).all()
        edits, reads = (edit("resid_pre", 0, 1, (2,)),), reads_of(backend, [1, 2])
        expected = forward(backend, chunk([1, 2], 0, TEXT)._replace(edits=edits))
        fed = chunk([3, 4], 0, [EMBEDDED] * len(TEXT))._replace(vectors=[Vector(row) for row in whole[TEXT]])
        assert (forward(backend, fed._replace(edits=edits, reads=tuple(reads.values()))) == expected).all()
        with pytest.raises(ValueError, match="token id 320"):
            backend.embeddings([320])
    check_reads(lab, reads, lab.hooks.run(TEXT, edits)[1])


def test_the_embeddings_of_a_quantized_model_with_tied_weights(quantized_gguf, reference):
    with contextlib.closing(Backend(quantized_gguf, ModelOptions(256, "f16", 1, 0))) as backend:
        rows = backend.embeddings(X[:4])
        fed = chunk([2], 0, [EMBEDDED] * 4)._replace(vectors=[Vector(row) for row in rows])
        assert (forward(backend, fed) == forward(backend, chunk([1], 0, X[:4]))).all()
    assert_close(rows, reference.model.get_input_embeddings().weight[X[:4]].detach().numpy(), 0.01)


@only("llama")
def test_a_recipe_takes_edits_and_given_vectors(lab):
    with lab.open() as backend:
        tokens, given = [*X[:4], EMBEDDED, *X[5:9]], [(4, backend.embeddings(X[4:5]).tobytes())]
        for head in (0, 1):  # The pool holds the first recipe when the second comes.
            patch = edit("z", 0, 0, None, (head,))
            plan = Plan(Recipe("", tokens, list(range(9)), edits=[(2, (patch,)), (7, ())], given=given))
            *_, (_, rows) = backend.bench.compute(plan, {}, 9, [8])
            expected, _ = lab.hooks.run(X[:9], [edit("z", 0, 0, (2, 3, 4, 5, 6), (head,))])
            lab.close_to(rows, expected[8:])


@only("qwen3_moe")
def test_an_edit_that_does_not_fit_is_refused(lab):
    with lab.open() as backend:
        backend.check_edits((edit("z", 1, noise(2, 64), (5, 0), (3,)), edit("mlp_out", 0, 1)))
        for wrong, words in [
            (edit("pattern", 0, 1), "cannot change pattern"),
            (edit("mlp_act", 0, 1), "cannot change mlp_act"),
            (edit("z", 2, 1), "layer 2"),
            (edit("z", 0, 1, None, (4,)), "heads"),
            (edit("mlp_out", 0, 1, None, (0,)), "heads"),
            (edit("z", 0, 1, (1, 1)), "positions"),
            (edit("z", 0, noise(2, 256)), "512 values do not fit"),
            (edit("z", 0, np.inf), "finite"),
        ]:
            with pytest.raises(ValueError, match=words):
                backend.check_edits((wrong,))


@pytest.mark.slow
def test_every_point_of_gpt2_with_its_own_weights():
    name = "openai-community/gpt2"
    lab = Lab(name, prepare(f"{name}:F32", lambda *_, **__: None), 5e-3)
    tokens = lab.reference.encode("When Mary and John went to the store, John gave a drink to")
    with lab.open() as backend:
        patches = [edit(point, 8, 0.1, (3, 13)) for point in POINTS if point != "pattern"]
        for edits in [(), *zip(patches), (edit("z", 9, 0, None, (9, 6)),)]:
            reads = reads_of(backend, range(len(tokens)), len(tokens))
            inputs = chunk([1], 0, tokens, outputs=[13])._replace(edits=edits, reads=tuple(reads.values()))
            logits, expected = lab.hooks.run(tokens, edits)
            assert_close(forward(backend, inputs), logits[13:], 0.05)
            assert set(reads) == set(expected)
            check_reads(lab, reads, expected)
