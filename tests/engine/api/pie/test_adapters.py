"""Adapters against transformers, and evolution strategies against a plain reading of their formulas.

Guests never see the noise, but with one parent an update moves the mean by exactly that seed's perturbation.
"""

import json

import numpy as np
import pytest
import safetensors.numpy

from engine.backend.adapters import checkpoint
from engine.backend.adapters.adapter import Geometry
from engine.protocol import events
from engine.protocol.commands import SendBlob
from engine.protocol.home import data_dir
from tests.engine.api.pie.support import assert_tops, matches
from tests.support import SAMPLES

LAYERS = 30
SAVE = """
def save(pointer):
    message.send_blob(wait(adapter.download_adapter(q, pointer, "test")).get())
"""


def header(data):
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]


def checkpoints(result):
    assert result.failure is None, result.failure.message
    return [event.data for event in result.of(events.BlobSent)]


def with_blob(pie, data, script, **names):
    run = pie.launch(f"{SAVE}blob = wait(message.receive_blob()).get()\n{script}", **names)
    pie.engine.ask(SendBlob(run, data))
    return pie.engine.finish(run)


def edited(data, tensors=(), **metadata):
    return safetensors.numpy.save(safetensors.numpy.load(data) | dict(tensors), header(data) | metadata)


def moved_by(pie, data, seeds):
    """For each seed, the checkpoint whose means are those of `data` plus that seed's perturbation."""
    script = """
(lora,) = allocate(ADAPTER, 1)
adapter.upload_adapter(q, lora, "", blob)
adapter.download_adapter(q, lora, "start")
for seed in seeds:
    adapter.upload_adapter(q, lora, "start", common.Blob(b""))
    evolve.update_adapter(q, lora, [0], [seed], 0)
    save(lora)
"""
    result = with_blob(pie, edited(data, population_size="1"), script, seeds=seeds)
    return [safetensors.numpy.load(each) for each in checkpoints(result)]


@pytest.fixture(scope="module")
def trained(pie):
    """Checkpoints of rank 3: fresh, and after one and two generations."""
    return checkpoints(
        pie.run(
            SAVE
            + """
(lora,) = allocate(ADAPTER, 1)
evolve.initialize_adapter(q, lora, 3, 6, 6, 0.5, 0.0078125)
save(lora)
evolve.update_adapter(q, lora, [5, 4, 3, 2, 1, 0], [1, 2, 3, 4, 5, 6], 0)
save(lora)
evolve.update_adapter(q, lora, [0.5, -1, 9, 0.25, 3, -2], [11, 12, -2**63, 14, 0, 16], 0.0078125)
save(lora)
"""
        )
    )


def test_a_fresh_adapter(trained):
    tensors = safetensors.numpy.load(trained[0])
    down = np.array([tensors[f"qkv_down_weight.{layer}"] for layer in range(LAYERS)])
    assert down.shape == (LAYERS, 576, 9)
    assert (np.abs(down).max(), down.std()) == pytest.approx((1 / 3, 1 / 3 / 3**0.5), rel=0.01)
    for name, value in {
        "qkv_up_weight": 0,
        "qkv_up_sigma": 0.0078125,
        "diag_C_up": 1,
        "ps_up": 0,
        "pc_up": 0,
    }.items():
        assert np.array_equal(tensors[f"{name}.29"], np.full((3, 960), value))


def test_seeds_no_seed_and_no_adapter_share_a_batch_and_match_transformers(pie, reference, trained, x):
    seeds = [7, 8, -1]
    script = """
lora, other = allocate(ADAPTER, 2)
adapter.upload_adapter(q, lora, "", blob)
evolve.initialize_adapter(q, other, 12, 1, 2, 0.5, 0.1)
wait(q.synchronize())
ask(q, x[:200])
variants = [(lora, seed) for seed in (*seeds, 0, None)] + [(other, 0), (None, None)]
results = [ask(model.create_queue(), x[:6], with_adapter=pointer, seed=seed, indices=[2, 5]) for pointer, seed in variants]
return [tops(result) for result in results]
"""
    result = with_blob(pie, trained[1], script, x=x, seeds=seeds)
    assert len(pie.engine.batches(result)) == 2
    means, expected = safetensors.numpy.load(trained[1]), []
    for tensors in (*moved_by(pie, trained[1], seeds), means, means):
        with reference.adapted(tensors, 6 / 3):
            expected.append(reference.logits(x[:6])[[2, 5]])
    expected += [reference.logits(x[:6])[[2, 5]]] * 2
    for ours, logits in zip(result.value, expected, strict=True):
        assert_tops(ours, logits)
    assert not any(matches(result.value[index][1], expected[index + 1][1]) for index in (0, 1, 2, 4))


def vector(tensors, down, up, layer):
    return np.concatenate([tensors[f"{name}.{layer}"].ravel() for name in (down, up)]).astype(float)


def state(tensors, layer):
    names = [("qkv_down_weight", "qkv_up_weight"), ("qkv_down_sigma", "qkv_up_sigma")]
    names += [(f"{name}_down", f"{name}_up") for name in ("ps", "pc", "diag_C")]
    return [vector(tensors, *pair, layer) for pair in names] + [tensors[f"layer_sigma.{layer}"].item()]


@pytest.mark.parametrize(
    ("generation", "best", "max_sigma"), [(0, [1, 2, 3], np.inf), (1, [-(2**63), 0, 11], 0.0078125)]
)
def test_an_update_follows_the_formulas(pie, trained, generation, best, max_sigma):
    before, after = (safetensors.numpy.load(data) for data in trained[generation : generation + 2])
    moved = moved_by(pie, trained[generation], best)
    for layer in (0, 17, 29):
        m, _, p_sigma, p_c, variance, sigma = state(before, layer)
        e = np.array([state(tensors, layer)[0] - m for tensors in moved])
        d, w = 3 * 576 * 3 + 3 * 960, np.log(3.5) - np.log([1, 2, 3])
        w /= w.sum()
        mu_eff = 1 / (w**2).sum()
        c_sigma, c_c = (mu_eff + 2) / (d + mu_eff + 5), (4 + mu_eff / d) / (d + 4 + 2 * mu_eff / d)
        c_1 = 2 / ((d + 1.3) ** 2 + mu_eff)
        c_mu = min(1 - c_1, 2 * (mu_eff - 2 + 1 / mu_eff) / ((d + 2) ** 2 + mu_eff))
        damp = 1 + c_sigma + 2 * max(0, np.sqrt((mu_eff - 1) / (d + 1)) - 1)
        chi = np.sqrt(d) * (1 - 1 / (4 * d) + 1 / (21 * d**2))
        y = w @ e / sigma
        p_sigma = (1 - c_sigma) * p_sigma + np.sqrt(c_sigma * (2 - c_sigma) * mu_eff) * y / np.sqrt(variance)
        norm = np.linalg.norm(p_sigma)
        new_sigma = np.clip(sigma * np.exp(c_sigma / damp * (norm / chi - 1)), 1e-7, max_sigma)
        h = norm < (1.4 + 2 / (d + 1)) * chi
        p_c = (1 - c_c) * p_c + h * np.sqrt(c_c * (2 - c_c) * mu_eff) * y
        variance = np.clip(
            (1 - c_1 - c_mu) * variance + c_1 * p_c**2 + c_mu * w @ (e / sigma) ** 2, 1e-8, 1e4
        )
        expected = [m + w @ e, new_sigma * np.sqrt(variance), p_sigma, p_c, variance, new_sigma]
        for ours, theirs, tolerance in zip(
            state(after, layer), expected, [1e-7, 2e-9, 1e-6, 1e-6, 7e-8, 1e-9], strict=True
        ):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


def test_noise_is_standard_normal_and_shared_by_no_two_seeds_or_layers(pie, trained):
    start = safetensors.numpy.load(trained[0])
    *others, zero = moved_by(pie, trained[0], [1, 2, 2**32 + 1, 0])
    noise = np.array(
        [(state(each, n)[0] - state(start, n)[0]) * 128 for each in others for n in range(LAYERS)]
    )
    assert (noise.mean(), noise.std(), (noise**4).mean()) == pytest.approx((0, 1, 3), abs=0.04)
    assert np.abs(np.corrcoef(noise) - np.eye(len(noise))).max() < 0.06
    assert np.array_equal(state(zero, 5)[0], state(start, 5)[0])


def test_commands_on_an_adapter_keep_their_order_across_queues_and_runs(pie, reference, trained, x):
    script = """
(lora,) = allocate(ADAPTER, 1)
adapter.upload_adapter(q, lora, "", blob)
common.export_resources(q, ADAPTER, [lora], "policy")
slow, urgent = model.create_queue(), model.create_queue()
slow.set_priority(common.Priority.LOW)
urgent.set_priority(common.Priority.HIGH)
before = ask(slow, x[:4], with_adapter=lora)
evolve.update_adapter(urgent, lora, [5, 4, 3, 2, 1, 0], [1, 2, 3, 4, 5, 6], 0)
return tops(before)
"""
    before = with_blob(pie, trained[0], script, x=x).value
    after = pie(
        """
        (lora,) = common.import_resources(q, ADAPTER, "policy")
        common.release_exported_resources(q, ADAPTER, "policy")
        return tops(ask(q, x[:4], with_adapter=lora))
        """,
        x=x,
    )
    assert_tops(before, reference.logits(x[:4])[-1:])
    with reference.adapted(safetensors.numpy.load(trained[1]), 2):
        assert_tops(after, reference.logits(x[:4])[-1:])


def test_a_checkpoint_is_on_disk_when_its_run_ends_and_any_name_stays_in_the_folder(pie, trained):
    file = data_dir() / "adapters" / "adapter_..%2F..%2F%41.safetensors"
    file.unlink(missing_ok=True)
    script = 'allocate(ADAPTER, 1)\nadapter.upload_adapter(q, 0, "", blob)\nadapter.download_adapter(q, 0, "../../A")'
    with_blob(pie, trained[2], script)
    saved, sent = (safetensors.numpy.load(data) for data in (file.read_bytes(), trained[2]))
    assert header(file.read_bytes()) == header(trained[2])
    assert all(np.array_equal(saved[name], sent[name]) for name in sent)


def test_a_checkpoint_that_cannot_be_saved_fails_its_run(pie):
    (blocked := data_dir() / "adapters" / "adapter_blocked.safetensors").mkdir(parents=True, exist_ok=True)
    script = 'allocate(ADAPTER, 1)\nevolve.initialize_adapter(q, 0, 1, 1, 1, 1, 1)\nadapter.download_adapter(q, 0, "blocked")'
    assert f"cannot save the checkpoint {blocked}" in pie.failure(script)


def test_a_version_1_checkpoint_opens_whole():
    """The sample is for a made-up model, and its entries count up from each tensor's own start."""
    data = bytes.fromhex((SAMPLES / "adapter-v1.hex").read_text())
    weights = checkpoint.decode(data, Geometry(1, 2, (2, 1, 1)))
    assert list(vars(weights.settings).values()) == [1, 16, 512, 0.5, 0.005]
    *arrays, sigma = weights.layers[0]
    assert np.array(arrays).tolist() == [list(range(start, start + 10)) for start in range(0, 50, 10)]
    assert sigma == 0.25


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda data: data[:-9], "not a whole safetensors file"),
        (lambda _: b"PK\3\4 archive/data.pkl", "a torch.save pickle, which is never opened"),
        (lambda data: edited(data, version="2"), "format version 2; this release reads 1"),
        (lambda data: edited(data, format="pt"), "its format is not pie-workbench-adapter"),
        (lambda data: edited(data, num_layers="32"), "is for a model with {'num_layers': 32"),
        (lambda data: edited(data, rank="4"), "lacks qkv_down_weight.0 as F32 of shape (576, 12)"),
        (lambda data: edited(data, alpha="much"), "metadata is damaged"),
        (lambda data: edited(data, {"layer_sigma.3": np.array([np.nan], "f")}), "not finite"),
        (lambda _: b"", "the blob is empty, and no checkpoint is saved as 'missing'"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name(pie, trained, spoil, reason):
    script = 'adapter.upload_adapter(q, allocate(ADAPTER, 1)[0], "missing", blob)'
    message = with_blob(pie, spoil(trained[0]), script).failure.message
    assert message.startswith("upload-adapter: ")
    assert reason in message


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        ("evolve.initialize_adapter(q, 0, 65, 1, 2, 0.5, 0.1)", "rank must be from 1 to 64, not 65"),
        ("evolve.initialize_adapter(q, 0, 1, float('inf'), 2, 0.5, 0.1)", "alpha must be finite"),
        ("evolve.update_adapter(q, 0, [1], [1, 2], 0)", "1 scores and 2 seeds for a population of 2"),
        ("evolve.update_adapter(q, 0, [1, float('nan')], [1, 2], 0)", "a score is not a number"),
        ("evolve.update_adapter(q, 1, [1, 2], [1, 2], 0)", "the adapter has not been initialized"),
        ("adapter.download_adapter(q, 0, 'n' * 65)", "the limit is 64"),
    ],
)
def test_a_wrong_command_is_refused_when_it_is_submitted(pie, mistake, reason):
    assert reason in pie.failure(
        f"allocate(ADAPTER, 2)\nevolve.initialize_adapter(q, 0, 1, 1, 2, 0.5, 0.1)\n{mistake}"
    )


def test_an_adapter_that_overflows_fails_its_own_run_and_spoils_no_batch_mate(pie, reference, x):
    start = 'subscription = message.subscribe("go")\nmessage.send("ready")\nwait(subscription)\n'
    prepare = (
        "allocate(ADAPTER, 1)\nevolve.initialize_adapter(q, 0, 1, 1e30, 1, 1, 1e30)\nwait(q.synchronize())\n"
    )
    bad = pie.launch(prepare + start + "tops(ask(q, x[:70], with_adapter=0, seed=1))", x=x)
    good = pie.launch(start + "return tops(ask(q, x[:90]))", x=x)
    for run in (bad, good):
        pie.engine.wait_for(events.MessageSent, run)
    pie('message.broadcast("go", "")')
    assert "an adapter made the activations overflow" in pie.engine.finish(bad).failure.message
    result = pie.engine.finish(good)
    assert_tops(result.value, reference.logits(x[:90])[-1:])
    (own,) = result.of(events.PassSubmitted)
    assert (
        len(
            pie.engine.wait_for(events.BatchRan, where=lambda batch: (own.pass_id, 90) in batch.passes).passes
        )
        == 2
    )


def test_a_failed_pass_leaves_the_slots_before_it_as_they_were(pie, reference, x):
    pie('build(q, x[:9], allocate(PAGE, 1)).execute()\ncommon.export_resources(q, PAGE, [0], "shared")', x=x)
    start = 'pages = common.import_resources(q, PAGE, "shared")\n'
    overflow = "evolve.initialize_adapter(q, allocate(ADAPTER, 1)[0], 1, 1e30, 1, 1, 1e30)\n"
    assert "overflow" in pie.failure(start + overflow + "tops(ask(q, [5], pages, 9, with_adapter=0, seed=1))")
    ours = pie(
        start
        + 'common.release_exported_resources(q, PAGE, "shared")\nreturn tops(ask(q, x[9:10], pages, 9))',
        x=x,
    )
    assert_tops(ours, reference.logits(x[:10])[-1:])
