"""Patched tokens and appended vectors in the inspector, against transformers."""

import numpy as np
import pytest

from tests.inferlets.sdk.hooked import activations, hooked, logprobs, setting
from tests.support import EXACT_MODEL, in_main
from tests.workbench.ui.conftest import inspecting
from workbench.ui.panels.tokens import TokensPanel
from workbench.ui.services.inspector import Reach

pytestmark = pytest.mark.inspector

CLEAN, CORRUPT = "The capital of France is", "The capital of Italy is"
PROGRAM = f"""
    clean, corrupt = inferlet.Context(), inferlet.Context()
    clean.fill({CLEAN!r})
    corrupt.fill({CORRUPT!r})
    ctx = corrupt.fork()
    ctx.patch("resid_pre", 4, await clean.read("resid_pre", 4, 3), 3)
    ctx.patch("z", 20, 0, slice(4, None), [1, 2])
    ctx.append(ctx.model.embeddings(ctx.model.tokenize(" called"))[0])
    ctx.patch("mlp_out", 9, 0, -1)
    await ctx.generate(2, 0)
    corrupt.patch("mlp_out", 25, 0.5)
"""


def test_patched_tokens_are_marked_and_show_the_patched_numbers_from_a_recording_too(
    open_window, exact_gguf, reference
):
    user = inspecting(open_window(exact_gguf))
    run = user.run(in_main(PROGRAM))
    assert run.failure is None, run.failure.traceback
    _, corrupt, fork = run.tree.branches
    view = user.window.panel(TokensPanel).view
    assert "fork of 2, sharing 3 tokens" in view.text.sections[2].heading()
    assert [each.trace.patched for each in run.passes[-2:]] == [["resid_pre", "z", "mlp_out"], []]
    tips = [user.hover(view, token) for token in fork.tokens]
    assert "Patched: resid_pre of layer 4 replaced" in tips[0]
    assert "Patched: z of heads 20.1, 20.2 set to 0" in tips[1]
    assert "‹embedding›" in tips[2]
    assert ["Patched" in tip for tip in tips] == [True, True, True, False, False]
    assert [bool(token.patches) for token in corrupt.tokens] == [False] * 5 + [True] * 5

    stream = activations(reference, reference.encode(CLEAN))["resid_pre"][4, 3]
    patches = ("resid_pre", 4, 3, stream), ("z", 20, (4, [1, 2]), 0), ("mlp_out", 9, 5, 0)
    ids = [*reference.encode(CORRUPT + " called"), fork.tokens[3].id]
    expected = logprobs(reference, ids, *patches)
    with hooked(reference, setting(*patches)):
        weights, lens = (
            reference.attention(ids)[:, :, -1],
            reference.head(reference.layer_outputs(ids)[:, -1]),
        )
    standing = logprobs(reference, ids[:4], ("mlp_out", 25, slice(None), 0.5))[-1, ids[4]]

    def check(user, run):
        def ask(question):
            task = user.window.hub.spawn(question)
            user.wait(task.done)
            return task.result()

        inspector, (_, corrupt, fork) = user.window.inspector, run.tree.branches
        assert np.abs(ask(inspector.attention_map(fork.tip, True)).weights - weights).max() < 2e-3
        found = [choice.distribution.ids[0] for choice in ask(inspector.lens(fork.tip))]
        assert found == lens.argmax(1).tolist()
        compared = ask(inspector.contrast([fork.tokens[1], fork.tip], EXACT_MODEL))
        ours = [each.logprobs for each in compared.values()]
        assert np.abs(np.transpose(ours) - expected[[3, -1], [ids[4], fork.tip.id]]).max() < 5e-3
        ask(inspector.score(run))
        scored = [each.own.logprob for each in (corrupt.tokens[4], corrupt.tip, fork.tokens[1])]
        plain = reference.logprobs(ids[:4])[-1, ids[4]]
        assert scored == pytest.approx([plain, standing, expected[3, ids[4]]], abs=5e-3)

    check(user, run)
    user.window.inspector.explore(fork.tip, Reach(2), rival := int(np.argsort(-expected[-1])[1]))
    found = user.wait(lambda: (last := user.session.runs[-1]) is not run and not last.live and last)
    after = np.exp(logprobs(reference, [*ids, rival], *patches)[-1]).max()
    assert found.tree.latest.probability == pytest.approx(after, abs=1e-3)

    path = user.window.recordings.recorder.paths[run.id, run.started]
    user.window.quit()
    later = inspecting(open_window(exact_gguf, files=[path]))
    later.wait(lambda: later.session.models)
    check(later, later.wait(lambda: (shown := later.window.hub.selection.run) and not shown.live and shown))
