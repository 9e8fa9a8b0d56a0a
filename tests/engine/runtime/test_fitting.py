"""A model on a device with little memory. The device is a real worker, and the engine a real process."""

import contextlib
import sys

import psutil
import pytest
from msgspec.structs import replace

from engine.models.cache_shape import CacheShape
from engine.models.convert import convert
from engine.protocol.commands import LoadModel
from engine.protocol.errors import DoesNotFit, with_advice
from engine.protocol.values import ModelOptions
from engine.runtime.serving.fitting import Needs, Room, fit
from tests import mock_device, tiny_models
from tests.support import MODEL, Engine

MB = 1_000_000
ANSWER = "return (await ctx.generate(max_tokens=4, temperature=0)).ids"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Each of its 6 blocks has 0.6 MB of weights, and 8.4 MB of the default pool."""
    folder = tmp_path_factory.mktemp("tiny")
    tiny_models.save(folder, tiny_models.byte_level(), num_hidden_layers=6)
    convert(folder, path := folder / "tiny.gguf", "tiny", "F32", lambda *_: None)
    return str(path)


@pytest.fixture(scope="module")
def long_tiny(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "tiny.gguf"
    tiny_models.rewrite(tiny, path, settings={"context_length": 131_072})
    return str(path)


@pytest.fixture(scope="module")
def workers():
    """They outlive the engine, which aborts if it frees a model whose worker has gone."""
    kinds = {
        "small": {"free": 93 * MB},
        "roomy": {"free": 600 * MB},
        "full": {"free": MB},
        "counting": {"free": 600 * MB, "counting": True},
        "liar": {"free": 10_000 * MB, "real": 200 * MB * (sys.platform == "linux")},
    }
    with contextlib.ExitStack() as stack:
        yield {name: (stack.enter_context(mock_device.worker(**kind)),) for name, kind in kinds.items()}


@pytest.fixture(scope="module")
def load(tiny, workers):
    with Engine() as engine:

        def load(options, model=tiny):
            info = engine.ask(LoadModel(model, replace(options, threads=1), replace=True))
            return info, engine.do("ctx = inferlet.Context(); ctx.fill('One, two')\n" + ANSWER).value

        yield load


def test_the_default_pool_gives_way_first_and_then_the_layers(load, workers):
    cpu, expected = load(ModelOptions(gpu_layers=0))
    assert (cpu.device, cpu.warning) == ("CPU", None)
    name = f"worker {workers['small'][0]}"

    info, answer = load(ModelOptions(workers=workers["small"]))
    assert (info.device, info.pages * info.page_size, answer) == (name, 8192, expected)
    assert f"on {name}, which has 93 MB free. So its KV pool holds only 8,192 tokens." in info.warning

    info, answer = load(ModelOptions(16000, workers=workers["small"]))
    assert (info.device, info.pages * info.page_size, answer) == (f"{name}, 5 of 7 layers", 16000, expected)
    assert "2 of its 7 layers run on the CPU" in info.warning


def test_a_default_pool_grows_on_a_device_with_room_and_a_chosen_one_does_not(load, workers, long_tiny):
    # A token takes 6 layers x 2 heads x 64 values x K and V x 2 bytes. A quarter of 590 MB holds 48,014.
    assert load(ModelOptions(workers=workers["roomy"]), long_tiny)[0].pages * 16 == 11 * 4096
    assert load(ModelOptions(16384, workers=workers["roomy"]), long_tiny)[0].pages * 16 == 16384
    info, _ = load(ModelOptions(16384, workers=workers["small"]))
    assert (info.pages * 16, info.device.endswith("of 7 layers")) == (16384, True)


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the worker's address space")
def test_a_default_pool_that_cannot_be_allocated_falls_back_to_the_base_size(load, workers, long_tiny):
    info, _ = load(ModelOptions(workers=workers["liar"]), long_tiny)
    assert (info.device, info.pages * 16) == (f"worker {workers['liar'][0]}", 16384)


def test_what_was_asked_for_is_not_changed_and_every_offer_loads(load, workers):
    with pytest.raises(DoesNotFit, match=r"needs \d+ MB .* has 93 MB free") as refusal:
        load(ModelOptions(gpu_layers=99, workers=workers["small"]))
    offers = refusal.value.offers
    assert [offer.label for offer in offers] == ["a pool of 8,192 tokens", "5 GPU layers", "the CPU alone"]
    assert [load(offer.options)[0].warning for offer in offers] == [None] * 3


def test_a_full_device_does_not_fall_back_to_the_cpu(load, workers):
    with pytest.raises(DoesNotFit) as refusal:
        load(ModelOptions(workers=workers["full"]))
    assert with_advice(refusal.value).endswith("has 1 MB free. Try the CPU alone (--gpu-layers 0).")


def test_a_model_makes_room_for_its_successor_if_both_do_not_fit(load, workers):
    options = ModelOptions(80_000, workers=workers["counting"])  # a pool of 250 MB
    assert [load(options)[0].warning for _ in range(2)] == [None, None]


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the worker's address space")
def test_a_device_that_has_less_than_it_claims(load, workers):
    with pytest.raises(DoesNotFit, match="alloc") as refusal:
        load(ModelOptions(200_000, workers=workers["liar"]))
    assert refusal.value.offers[0].label == "a pool of 100,000 tokens"
    assert load(ModelOptions(gpu_layers=0))[0].device == "CPU"


def test_each_of_several_devices_must_hold_its_share():
    needs = Needs([10 * MB, 10 * MB, 10 * MB, 50 * MB], CacheShape([0] * 3, [0] * 3), 0, 0)
    rooms = [Room("a", 50 * MB), Room("b", 50 * MB)]  # together they have enough
    with pytest.raises(DoesNotFit, match="needs 65 MB on b"):
        fit("it", needs, rooms, ModelOptions(gpu_layers=4))


@pytest.mark.slow
def test_what_was_fitted_stays_within_the_free_memory(quantized_gguf):
    before = set(psutil.Process().children())
    with mock_device.worker(free=300 * MB) as address:
        (process,) = set(psutil.Process().children()) - before
        idle = process.memory_info().rss
        with Engine() as engine:
            info = engine.ask(LoadModel(MODEL, ModelOptions(16000, workers=(address,))))
            assert "of 31 layers" in info.device
            scoring = "ctx = inferlet.Context(); ctx.fill('Go'); return len(await ctx.score(' on' * 600))"
            assert engine.do(scoring).value == 600
            grown = process.memory_info().rss - idle
            print(info.device, grown)
            # A worker may be a Mac, so the fit keeps room for Metal's copies. This worker never takes it.
            for_metal = 2 * 16000 * 768 + 576 * (64 << 10)
            assert 200 * MB < grown + for_metal < 300 * MB
