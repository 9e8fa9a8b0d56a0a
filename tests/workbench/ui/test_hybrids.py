"""A model with recurrent layers in the window: its states, its replays, and what it cannot do."""

import itertools
import json
import textwrap
from functools import partial

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PySide6.QtGui import QColor, QTextDocumentFragment

from engine.protocol import events
from engine.protocol.values import ModelOptions
from tests import tiny_families
from tests.reference import Reference
from tests.support import Engine, in_main
from tests.workbench.server.support import Hosted
from tests.workbench.state.test_recordings import record
from tests.workbench.ui.conftest import cells, inspecting
from tests.workbench.ui.inspector.test_branches import explored
from tests.workbench.ui.test_gallery import find
from tests.workbench.ui.test_reuse import in_traffic, passes_of
from workbench.recordings import saving
from workbench.recordings.format import read_batches
from workbench.remote.addresses import Target
from workbench.remote.client import RemoteClient
from workbench.state.provenance import Provenance
from workbench.state.session.session import Session
from workbench.state.traffic.chrome import chrome_trace
from workbench.ui.panels.attention import AttentionPanel
from workbench.ui.panels.branches import BranchesPanel
from workbench.ui.panels.findings import FindingsPanel
from workbench.ui.panels.launch import LaunchPanel
from workbench.ui.panels.lens import LensPanel
from workbench.ui.panels.library import LibraryPanel
from workbench.ui.panels.metrics import MetricsPanel
from workbench.ui.panels.pages import PagesPanel

X = np.random.default_rng(3).integers(5, 250, 60).tolist()
SMALL = ModelOptions(kv_tokens=1024, kv_type="f32", threads=1)
# The first pass leaves a state at its end. After the rewind, the 13 tokens that are left must run again.
REWIND = f"""
ctx = inferlet.Context()
ctx.extend({X[:15]})
await ctx.distribution()
ctx.rewind(2)
ctx.extend({X[12:17]})
await ctx.distribution()
"""


@pytest.fixture(scope="module")
def qwen():
    return tiny_families.saved("qwen3_5_text")


def states_of(session):
    (pool,) = session.traffic.pools.values()
    return sorted(pool.states.elements())


def test_states_show_beside_the_pages_and_replays_beside_the_computed_tokens(open_window, qwen):
    user = in_traffic(open_window(qwen[1], flags=SMALL))
    run = user.start_run(in_main(REWIND + "await inferlet.receive()"))
    user.wait(lambda: run.awaited)
    assert (passes_of(user, "New"), passes_of(user, "Batch replay")) == (["15", "5"], ["", "13"])
    assert cells(user.show(MetricsPanel).table, "Replayed") == ["13", "13"]
    assert [record for _, _, record in run.activity.recomputing] == run.passes[1:]
    trace = json.loads(chrome_trace(user.session.traffic))["traceEvents"]
    assert [each["args"]["replayed"] for each in trace if each["name"].startswith("batch")] == [0, 13]
    assert not user.session.traffic.findings.found

    pages, last = user.show(PagesPanel), run.passes[-1].pages[-1]
    # Two layers each keep 4 heads of 32 by 32 numbers, and 3 inputs of a convolution over 256 channels.
    size, kept = 2 * (4 * 32 * 32 + 3 * 256) * 4, len(states_of(user.session))
    assert pages.states.text().endswith(f"{kept} of 8 slots in use · {kept * size / 1e3:.0f} kB of 311 kB")
    image, marked = pages.map.viewport().grab().toImage(), QColor(user.window.hub.theme.colours.keyword)
    bars = [image.pixelColor(pages.map.rect_of(page).topRight()) == marked for page in (last, 60)]
    assert bars == [True, False]
    user.click(pages.map.viewport(), pages.map.rect_of(last).center())
    user.wait(lambda: "2 of 16 slots · 1 checkpoint" in pages.about.text())
    user.window.hub.message_entered.emit(run, "go")
    user.wait(lambda: not run.live)

    user.run(in_main("for _ in range(80):" + textwrap.indent(REWIND, "    ")))
    assert cells(user.show(FindingsPanel).table, "Finding") == ["Replays take much of the work"]


def test_attention_has_its_true_layers_and_a_steered_fork_can_be_inspected_and_explored(open_window, qwen):
    user, reference = inspecting(open_window(qwen[1], flags=SMALL)), Reference(qwen[0])
    run = user.run(
        in_main(f"""
        ctx = inferlet.Context()
        ctx.extend({X[:15]})
        await ctx.generate(1, 0, allowed=[50])
        await ctx.distribution()
        fork = ctx.fork()
        fork.steer(1, await ctx.hidden(1), 0.5)
        await fork.generate(1, 0, allowed=[51])
    """)
    )
    token, panel = run.tree.branches[0].tokens[15], user.show(AttentionPanel)
    user.pick(panel.query, "From this token")
    user.window.hub.select_token(token)
    user.wait(lambda: panel.inquiry.answer and panel.layer.count() > 1)
    assert [panel.layer.itemText(n) for n in range(panel.layer.count())] == ["all", "1", "3"]
    with torch.no_grad():
        expected = reference.model(torch.tensor([[*X[:15], 50]]), output_attentions=True).attentions
    user.pick(panel.layer, "3")
    assert panel.weights == pytest.approx(expected[-1][0, :, -1].mean(0).numpy(), abs=2e-3)

    steered, lens = run.tree.branches[1].tokens[-1], user.show(LensPanel)
    user.window.hub.select_token(steered)
    user.wait(lambda: lens.inquiry.answer or lens.inquiry.problem)
    assert lens.inquiry.problem is None
    assert lens.inquiry.answer[-1].logprob == pytest.approx(steered.choice.logprob, abs=2e-3)

    branches = user.show(BranchesPanel)
    user.window.hub.select_token(token)
    for box, value in ((branches.depth_box, 3), (branches.width_box, 2), (branches.mass_box, 1)):
        box.setValue(value)
    user.click(branches.expand_button)
    paths = [[]]
    for _ in range(3):
        with torch.no_grad():
            rows = reference.model(torch.tensor([X[:15] + path for path in paths])).logits[:, -1]
        paths = [
            [*path, top] for path, row in zip(paths, rows, strict=True) for top in row.topk(2)[1].tolist()
        ]
    found = [[end.previous.previous.id, end.previous.id, end.id] for end in explored(user, branches)]
    assert sorted(found) == sorted(paths)

    pieces = token.branch.pieces  # No tiny family has a graph so unusual that it lacks these.
    pieces.model = replace(pieces.model, lacks=("attention", "layers"))
    user.window.hub.select_token(token.previous)
    for kind, words in ((AttentionPanel, "cannot show its attention"), (LensPanel, "cannot read or steer")):
        label = user.show(kind).placeholder
        user.wait(lambda label=label, words=words: f"qwen3_5_text {words}" in label.text())


def test_the_gallery_says_before_a_run_which_examples_the_model_cannot_run(open_window, qwen):
    user = open_window(qwen[1], flags=SMALL)
    tree, form = user.show(LibraryPanel).tree, user.show(LaunchPanel)

    def tip(name):
        return QTextDocumentFragment.fromHtml(find(tree, name).toolTip(0)).toPlainText()

    user.wait(lambda: "cannot hide tokens" in tip("attention_sink.py"))
    assert "cannot" not in tip("steering.py") + form.obstacle.text()
    user.command("Open example: hierarchical_mask.py")
    user.wait(form.obstacle.isVisible)
    reason = form.obstacle.text().partition(". ")[2].removesuffix(".")
    assert reason.startswith("qwen3_5_text cannot hide")
    assert reason in user.run().failure.message
    user.editor.replace_text(in_main("pass"))
    user.wait(lambda: not form.obstacle.isVisible())


def test_states_reach_clients_late_windows_and_recordings_and_a_saved_run_has_only_its_own(
    open_window, qwen, tmp_path
):
    wait = "await inferlet.receive()"
    with (
        Hosted(qwen[1], kv_tokens=1024, threads=1) as host,
        Engine(connect=partial(RemoteClient, Target(host.url), own_only=True)) as client,
    ):
        host.wait_for(
            events.RunWaiting,
            host.launch(
                in_main(f"(ctx := inferlet.Context()).extend({X[30:40]})\nawait ctx.distribution()\n{wait}")
            ),
        )
        theirs = host.wait_for(events.StatesChanged).pages
        client.wait_for(events.RunWaiting, number := client.launch(in_main(REWIND + wait)))
        host.wait_for(events.RunWaiting, number)
        latest, so_far = host.wait_for(events.StatesChanged).pages, host.events[:]
        assert [each.pages for each in client.events if isinstance(each, events.StatesChanged)][-1] == latest
        user = open_window(place=Target(host.url))
        user.wait(lambda: user.session.traffic.pools and states_of(user.session) == latest)
        user.window.quit()

    record(so_far, path := tmp_path / "all.pierec")
    saving.save_runs({path: [number]}, saved := tmp_path / "one.pierec")
    whole, one, summary = Session(), Session(), Session()
    summary.expected[0] = Provenance(summary=True)
    for session, file in ((whole, path), (one, saved), (summary, path)):
        session.apply(itertools.chain(*read_batches(file)))
    assert not summary.runs[0].passes
    assert states_of(whole) == states_of(summary) == latest
    assert states_of(one) == [page for page in latest if page not in theirs] != latest
