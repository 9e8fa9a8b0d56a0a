"""A model is refused at load if its graph cannot be paged, or if paging it gives other results."""

import numpy as np
import pytest

from engine.backend import layout
from engine.backend.backend import Backend
from engine.backend.long_rope import LongRope
from engine.backend.native import decoder, ggml, graph, recurrent, self_check, survey
from engine.backend.native.graph import PagedGraph
from engine.backend.native.llama_context import LlamaContext
from engine.backend.states import States
from engine.protocol.errors import EngineError
from engine.protocol.values import ModelOptions
from tests import tiny_families, tiny_models
from tests.engine.backend.test_long_rope import saved_with_long_rope


def load(path):
    Backend(path, ModelOptions(256, "f16", 1, 0)).close()


def wrap(monkeypatch, owner, name, change):
    """Passes each result of a function through `change`."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: change(original(*arguments)))


def a_window_one_too_wide(monkeypatch):
    wrap(
        monkeypatch,
        self_check.SelfCheck,
        "_find_window",
        lambda found: (layout.Window(found[0].size + 1), found[1]),
    )


def chunks_for_a_window(monkeypatch):
    wrap(
        monkeypatch,
        self_check.SelfCheck,
        "_find_window",
        lambda found: (found[0]._replace(chunked=True), found[1]),
    )


def the_window_in_the_other_layers(monkeypatch):
    wrap(
        monkeypatch,
        self_check.SelfCheck,
        "_find_window",
        lambda found: (found[0], [not each for each in found[1]]),
    )


def no_window_in_decode_steps(monkeypatch):
    wrap(monkeypatch, decoder.Steps, "lay_out", lambda found: found._replace(near_mask=found.mask))


def no_temperature(monkeypatch):
    wrap(monkeypatch, LlamaContext, "temperatures", np.ones_like)


def shifted_positions(monkeypatch):
    wrap(
        monkeypatch, decoder.Decoder, "_lay_out", lambda found: found._replace(positions=found.positions + 1)
    )


def one_axis_of_positions(monkeypatch):
    one = np.array([[1], [0], [0], [0]], np.int32)
    monkeypatch.setattr(PagedGraph, "axes", property(lambda _: one, lambda *_: None), raising=False)


def writes_to_other_cells(monkeypatch):
    wrap(monkeypatch, decoder, "lay_out", lambda found: found._replace(write_cells=found.write_cells + 16))


def the_other_texts_state(monkeypatch):
    wrap(monkeypatch, States, "begin", lambda rows: [0] if len(rows) == 1 else rows)


@pytest.mark.parametrize(
    ("family", "sabotage", "complaint"),
    [
        ("olmo3", a_window_one_too_wide, "the mask of attention layer 0"),
        ("gemma4_text", chunks_for_a_window, "the mask of attention layer 0"),
        ("gpt_oss", the_window_in_the_other_layers, "the mask of attention layer 0"),
        ("gemma4_text", no_window_in_decode_steps, "the mask of attention layer 0"),
        ("ministral3", no_temperature, "the input inp_attn_scale"),
        ("lfm2", shifted_positions, "the input inp_pos"),
        ("qwen3_5_text", one_axis_of_positions, "the input inp_pos"),
        ("ministral3", writes_to_other_cells, "its logits are off"),
        ("qwen3_5_text", the_other_texts_state, "its logits are off"),
        ("nemotron_h", the_other_texts_state, "its logits are off"),
    ],
)
def test_the_self_check_notices(monkeypatch, family, sabotage, complaint):
    sabotage(monkeypatch)
    with pytest.raises(EngineError, match=f"failed the paging self-check: {complaint}"):
        load(tiny_families.saved(family)[1])


def test_the_self_check_reaches_past_a_window_that_is_longer_than_the_pool(monkeypatch, tmp_path):
    settings = {"attention.sliding_window": 100_000}
    tiny_models.rewrite(tiny_families.saved("olmo3")[1], path := tmp_path / "wide.gguf", "olmo2", settings)
    load(path)
    a_window_one_too_wide(monkeypatch)
    with pytest.raises(EngineError, match="the mask of attention layer 0"):
        load(path)


def test_the_self_check_notices_other_rope_factors(monkeypatch, tmp_path):
    wrap(monkeypatch, LongRope, "is_long", lambda long: not long)
    with pytest.raises(EngineError, match="the input rope_factors"):
        load(saved_with_long_rope(tmp_path))


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ((survey.MASK, "flags"), 0, "an attention mask that its graph computes"),
        ((survey.VALUES, "view_src"), None, "attention that does not simply read its KV cache"),
    ],
)
def test_attention_that_pages_cannot_serve_is_refused(tiny, monkeypatch, field, value, reason):
    def of_a_changed_graph(nodes, logits):
        node = [each for each in map(ggml.tensor_at, nodes) if each.op == ggml.op("FLASH_ATTN_EXT")][-1]
        source = ggml.tensor_at(node.src[field[0]])
        own = getattr(source, field[1])
        setattr(source, field[1], value)
        try:
            return survey.survey(nodes, logits)
        finally:
            setattr(source, field[1], own)

    monkeypatch.setattr(graph, "survey", of_a_changed_graph)
    with pytest.raises(EngineError, match=reason):
        load(tiny)


def test_a_cache_that_we_would_not_keep_for_each_text_is_refused(monkeypatch):
    wrap(monkeypatch, recurrent, "clearing_nodes", lambda found: found[1:])
    with pytest.raises(EngineError, match="the cache 'cache_r_l0'"):
        load(tiny_families.saved("lfm2")[1])


def test_an_unknown_input_is_refused(monkeypatch):
    monkeypatch.setattr(survey, "_REWRITTEN", (survey.POSITIONS,))
    with pytest.raises(EngineError, match="the graph input 'inp_attn_scale'"):
        load(tiny_families.saved("ministral3")[1])


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"attention.causal": False}, "an encoder model"), ({"attention.indexer.top_k": 8}, "sparse attention")],
)
def test_a_kind_of_model_is_refused_by_its_settings(tiny, tmp_path, settings, reason):
    tiny_models.rewrite(tiny, path := tmp_path / "other.gguf", settings=settings)
    with pytest.raises(EngineError, match=reason):
        load(path)
