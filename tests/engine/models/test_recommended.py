"""The sampler defaults that a model's makers recommend."""

import json

import gguf
import pytest

from engine.models.convert import convert
from engine.protocol.commands import LoadModel
from engine.protocol.values import ModelOptions
from tests import tiny_models
from tests.support import Engine

F32, I32, TEXT = gguf.GGUFValueType.FLOAT32, gguf.GGUFValueType.INT32, gguf.GGUFValueType.STRING
KEYS = gguf.Keys.General


@pytest.fixture(scope="module")
def recommended_by():
    with Engine() as engine:
        yield lambda path: engine.ask(LoadModel(str(path), ModelOptions(kv_tokens=256))).recommended


def test_a_converted_folder_recommends_the_sensible_values_of_its_generation_config(tmp_path, recommended_by):
    tiny_models.save(tmp_path, tiny_models.byte_level())
    sensible = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}
    others = {"min_p": "high", "xtc_probability": 7, "xtc_threshold": True, "do_sample": True}
    (tmp_path / "generation_config.json").write_text(json.dumps(sensible | others))
    convert(tmp_path, path := tmp_path / "a.gguf", "a", "F32", lambda *_: None)
    found = recommended_by(path)
    assert found == sensible
    assert type(found["top_k"]) is int
    assert gguf.GGUFReader(path).fields[KEYS.SAMPLING_TEMP].contents() == pytest.approx(0.6)


def test_a_gguf_file_recommends_the_sensible_values_of_its_metadata(tmp_path, tiny, recommended_by):
    assert recommended_by(tiny) == {}
    general = {
        KEYS.SAMPLING_TEMP: (1.0, F32),
        KEYS.SAMPLING_TOP_K: (64, I32),
        KEYS.SAMPLING_MIN_P: (0.01, F32),
        KEYS.SAMPLING_XTC_THRESHOLD: (0.2, F32),
        KEYS.SAMPLING_TOP_P: (float("nan"), F32),
        KEYS.SAMPLING_PENALTY_REPEAT: (0.0, F32),
        KEYS.SAMPLING_XTC_PROBABILITY: ("often", TEXT),
    }
    tiny_models.rewrite(tiny, path := tmp_path / "b.gguf", extra=general)
    assert recommended_by(path) == {"temperature": 1, "top_k": 64, "min_p": 0.01, "xtc_threshold": 0.2}
