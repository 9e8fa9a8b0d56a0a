"""Passes of the 0.2 world, against transformers with 4D masks and position ids."""

import numpy as np
import pytest
import torch

from engine.protocol import events
from tests.engine.api.pie.support import assert_tops, matches, run_lengths, softmax


def test_prefill_decode_and_rollback_on_scattered_pages(pie, reference, x):
    prefill, *steps, rolled = pie(
        """
        pages = allocate(PAGE, 9)[::-3]
        results = [ask(q, x[:30], pages, indices=range(30))]
        results += [ask(q, [x[at]], pages, at) for at in range(30, 34)]
        results.append(ask(q, x[50:53], pages, 20))
        return [tops(result) for result in results]
        """,
        x=x,
    )
    assert_tops(prefill + [step[0] for step in steps], reference.logits(x[:34]))
    assert_tops(rolled, reference.logits(x[:20] + x[50:53])[-1:])


def masked(pie, x, start, positions, visible):
    return pie(
        """
        pages = allocate(PAGE, len(x) // 16 + 1)
        if start:
            assert build(q, x[:start], pages).execute() is None
        return tops(ask(q, x[start:], pages, start, positions, mask, indices=range(len(x) - start)))
        """,
        x=x,
        start=start,
        positions=positions[start:],
        mask=run_lengths(visible, start),
    )


def test_a_draft_tree(pie, reference, x):
    visible, depths = np.tri(28, dtype=bool), []
    visible[20:, 20:] = np.eye(8)
    for index, parent in enumerate([None, 0, 0, 1, 1, 2, None, 6]):
        depths.append(0 if parent is None else depths[parent] + 1)
        if parent is not None:
            visible[20 + index] |= visible[20 + parent]
    positions = [*range(20), *(20 + depth for depth in depths)]
    assert_tops(
        masked(pie, x[:28], 20, positions, visible), reference.logits(x[:28], positions, visible)[20:]
    )


@pytest.mark.parametrize("hidden", [slice(4, 30), slice(0, 9)], ids=["sink", "window"])
def test_a_single_token_is_masked_too(pie, reference, x, hidden):
    visible, positions = np.tri(41, dtype=bool), [*range(40), 700]
    visible[40, hidden] = False
    assert_tops(
        masked(pie, x[:41], 40, positions, visible), reference.logits(x[:41], positions, visible)[40:]
    )


def test_a_masked_pass_longer_than_a_batch(pie, reference, x):
    visible = np.tri(300, dtype=bool) & ~np.tri(300, k=-40, dtype=bool)
    visible[:, 0] = True
    assert_tops(masked(pie, x[:300], 0, list(range(300)), visible), reference.logits(x[:300], None, visible))


def test_an_attention_sink_that_drops_pages(pie, reference, x):
    ours = pie(
        """
        pages = allocate(PAGE, 4)
        build(q, x[:52], pages).execute()
        common.deallocate_resources(q, PAGE, pages[1:3])
        return tops(ask(q, x[52:55], [pages[0], pages[3]], 20, [52, 53, 54], indices=range(3)))
        """,
        x=x,
    )
    visible = np.tri(55, dtype=bool)
    visible[52:, 16:48] = False
    assert_tops(ours, reference.logits(x[:55], None, visible)[52:])


def test_long_mask_rows_are_clipped_and_short_ones_hide_the_rest(pie, reference, x):
    visible = np.tri(4, dtype=bool)
    visible[2, 2] = visible[3, 1] = False
    ours = pie(
        "return tops(ask(q, x, mask=[[2**32 - 1, 5], [1, 0, 9], [2], [1, 1, 7, 7]], indices=range(4)))",
        x=x[:4],
    )
    assert_tops(ours, reference.logits(x[:4], None, visible))


def test_imported_pages_serve_a_later_run_though_their_exporter_never_waited(pie, reference, x):
    pie(
        """
        pages = allocate(PAGE, 35)
        build(q, x[:550], pages).execute()
        common.export_resources(q, PAGE, pages, "prefix")
        common.deallocate_resources(q, PAGE, pages)
        """,
        x=x,
    )
    ours = pie(
        """
        pages = common.import_resources(q, PAGE, "prefix")
        common.release_exported_resources(q, PAGE, "prefix")
        build(q, x[100:132], allocate(PAGE, 2)).execute()  # would land on them, had they been freed
        return tops(ask(q, x[550:553], pages, 550))
        """,
        x=x,
    )
    assert_tops(ours, reference.logits(x[:553])[-1:])
    assert pie.engine.pages_used == 0


def test_unwritten_slots_are_hidden_whatever_their_page_held(pie, reference, x):
    pie("tops(ask(q, x[100:164], allocate(PAGE, 4)))", x=x)
    ours = pie("return tops(ask(q, x[:3], allocate(PAGE, 4), 50, [0, 1, 2], indices=range(3)))", x=x)
    assert_tops(ours, reference.logits(x[:3]))


def test_embeddings_come_out_after_the_final_norm_and_go_in_in_call_order(pie, reference, x):
    ours = pie(
        """
        slots, other = allocate(EMBEDDING, 3), model.create_queue()
        first = build(q, x[:9])
        forward.output_embeddings(first, slots, [8, 2, 8])
        assert first.execute() is None
        second = build(other, x[20:22])  # on another queue, and with no wait
        forward.input_embeddings(second, slots[:2], [2, 3])
        forward.input_tokens(second, x[22:23], [4])
        forward.input_embeddings(second, slots[2:], [5])
        forward.output_distributions(second, list(range(6)), 1, None)
        forward.output_embeddings(second, slots[2:], [0])  # must not reach this pass's own last input
        return tops(second.execute())
        """,
        x=x,
    )
    with torch.no_grad():
        hidden = reference.model.model(torch.tensor([x[:9]])).last_hidden_state[0]
        words = reference.model.model.embed_tokens(torch.tensor(x[20:23]))
        inputs = torch.stack([words[0], words[1], hidden[8], hidden[2], words[2], hidden[8]])
        assert_tops(ours, reference.model(inputs_embeds=inputs[None]).logits[0].numpy())


def test_tokens_and_distributions_are_two_lists_in_call_order_and_are_handed_over_once(pie, reference, x):
    early, tokens, distributions, again = pie(
        """
        import time
        step = build(q, x[:8])
        forward.output_distributions(step, [7], 1.0, 2)
        forward.output_tokens(step, [7, 0], 0)
        forward.output_distributions(step, [7, 3], 0.5, 1000)
        forward.output_tokens_top_k(step, [3], 5.0, 1)
        forward.output_distributions(step, [7], 0, 3)
        forward.output_distributions(step, [7], 1, 0)
        forward.output_distributions(step, [7], 1, None)
        result = step.execute()
        early = result.get_tokens(), result.get_distributions(), result.pollable().ready()
        while (tokens := result.get_tokens()) is None:  # published without any poll
            time.sleep(0.005)
        return early, tokens, result.get_distributions(), (result.get_tokens(), result.get_distributions())
        """,
        x=x,
    )
    logits = reference.logits(x[:8])
    assert (early, again) == ([None, None, False], [[], []])
    assert tokens == logits.argmax(-1)[[7, 0, 3]].tolist()
    assert [len(ids) for ids, _ in distributions] == [2, 64, 64, 3, 0, 32]
    assert_tops(
        [distributions[n] for n in (0, 1, 2, 5)], [logits[7], logits[7] * 2, logits[3] * 2, logits[7]]
    )
    assert distributions[3] == [np.argsort(-logits[7])[:3].tolist(), [1, 0, 0]]


def kept(probs, top_k=None, top_p=1.0, min_p=0.0):
    order = np.argsort(-probs)[:top_k]
    share = probs[order] / probs[order].sum()
    order = order[(share.cumsum() - share < top_p) & (share >= min_p * share[0])]
    return dict(zip(order.tolist(), probs[order] / probs[order].sum(), strict=True))


@pytest.mark.parametrize(
    ("call", "filters"),
    [
        ("output_tokens(step, draws, 0.7)", {}),
        ("output_tokens_top_k(step, draws, 0.7, 0)", {}),
        ("output_tokens_top_k(step, draws, 0.7, 3)", {"top_k": 3}),
        ("output_tokens_top_p(step, draws, 0.7, 0.6)", {"top_p": 0.6}),
        ("output_tokens_min_p(step, draws, 0.7, 0.2)", {"min_p": 0.2}),
        ("output_tokens_top_k_top_p(step, draws, 0.7, 5, 0.8)", {"top_k": 5, "top_p": 0.8}),
    ],
)
def test_each_sampler_draws_from_its_distribution(pie, reference, call, filters):
    prompt, count = reference.encode("She opened the door and"), 8000
    tokens = pie(
        f"step, draws = build(q, x), [len(x) - 1] * {count}\nforward.{call}\nreturn wait(step.execute()).get_tokens()",
        x=prompt,
    )
    expected = kept(softmax(reference.logits(prompt)[-1], 0.7), **filters)
    assert len(expected) > 1
    assert set(tokens) <= set(expected)
    for token, chance in list(expected.items())[:12]:
        assert abs(tokens.count(token) / count - chance) < 4.5 * (chance * (1 - chance) / count) ** 0.5


def test_draws_and_the_guests_own_randomness_follow_the_runs_seed(pie, x):
    script = """
        import os
        step = build(q, x[:4])
        forward.output_tokens(step, [3] * 20, 1.5)
        return wait(step.execute()).get_tokens(), os.urandom(8).hex()
    """
    first, same, other = (pie(script, x=x, seed=seed) for seed in (1, 1, 2))
    assert first == same
    assert first[0] != other[0]
    assert first[1] != other[1]


def test_a_sampling_mask_applies_to_every_output_and_the_events_keep_the_models_own_view(pie, reference, x):
    result = pie.run(
        """
        step = build(q, x[:6])
        forward.sampling_mask(step, [0, 5])
        forward.sampling_mask(step, [0, 300, 3, 48840])  # 300 to 302, and all past its end
        forward.output_tokens(step, [5] * 50, 2.0)
        forward.output_distributions(step, [2], 1, 12)
        result = wait(step.execute())
        return result.get_tokens(), result.get_distributions()
        """,
        x=x,
    )
    (tokens, (top,)), logits, allowed = (
        result.value,
        reference.logits(x[:6]),
        [300, 301, 302, *range(49143, 49152)],
    )
    assert set(tokens) <= set(allowed)
    assert matches(top, np.where(np.isin(np.arange(49152), allowed), logits[2], -np.inf))
    choice = result.of(events.TokenChosen)[0].choice
    assert matches((choice.distribution.ids, choice.distribution.probs), logits[5])
    assert choice.sampler_prob == pytest.approx(
        softmax(logits[5][allowed], 2)[allowed.index(choice.token)], 2e-3
    )


def test_executing_empties_the_builder_but_for_its_last_length(pie, reference, x):
    empty, ours = pie(
        """
        pages = allocate(PAGE, 1)
        step = build(q, x[:5], pages, mask=[[1]] * 5)
        forward.output_tokens(step, [4], 0)
        step.execute()
        empty = step.execute()
        forward.input_tokens(step, x[10:13], [0, 1, 2])
        forward.output_distributions(step, [2], 1, None)
        return empty, tops(step.execute())
        """,
        x=x,
    )
    assert empty is None
    assert_tops(ours, reference.logits(x[10:13])[-1:])


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        ("forward.input_tokens(step, [49152], [3])", "input-tokens: token id 49152 is not in the vocabulary"),
        ("forward.input_tokens(step, [1, 2], [3])", "input-tokens: there are 1 positions for 2 inputs"),
        ("forward.input_tokens(step, [1], [2**31])", "input-tokens: position 2147483648 is outside"),
        ("forward.input_tokens(step, [1] * 32766, [1] * 32766)", "32,769 inputs; the limit is 32,768"),
        ("forward.output_tokens(step, [0] * 32769, 1)", "32,769 outputs; the limit is 32,768"),
        (
            "forward.output_tokens(step, [3], 1)",
            "forward-pass.execute: output index 3 is past the pass's 3 inputs",
        ),
        (
            "forward.output_tokens(step, [0], float('nan'))",
            "output-tokens: temperature must be a finite number",
        ),
        ("forward.attention_mask(step, [[1], [2]])", "the mask has 2 rows for 3 inputs"),
        ("forward.attention_mask(step, [[1], [0, 2], [3]])", "the mask hides every slot from input 1"),
        ("forward.sampling_mask(step, [0, 60000])", "forbids every token"),
        ("forward.kv_cache(step, [7], 3)", "kv-cache: 7 names none of the pages that the run holds"),
        ("forward.kv_cache(step, pages, 0)", "must be from 1 to 16, not 0"),
        ("forward.kv_cache(step, pages, 17)", "must be from 1 to 16, not 17"),
        ("forward.kv_cache(step, pages, 2)", "2 slots in use, too few for the pass's 3 inputs"),
        ("forward.kv_cache(step, pages * 2, 3)", "lists one page twice"),
        ("common.deallocate_resources(q, PAGE, pages)", "forward-pass.execute: 0 names none of the pages"),
        (
            "forward.input_embeddings(step, allocate(EMBEDDING, 1), [3])",
            "an embedding that no pass has written",
        ),
        ("forward.output_embeddings(step, allocate(EMBEDDING, 2), [0])", "2 embeddings for 1 indices"),
        ("evolve.set_adapter_seed(step, 1)", "set-adapter-seed: the pass has no adapter yet"),
        ("adapter.set_adapter(step, allocate(ADAPTER, 1)[0])", "adapter has not been initialized"),
    ],
)
def test_a_bad_pass_ends_its_run_with_the_call_and_the_reason(pie, mistake, reason):
    assert reason in pie.failure(
        f"pages = allocate(PAGE, 1)\nstep = build(q, [1, 2, 3], pages)\n{mistake}\nstep.execute()"
    )
    assert pie.engine.pages_used == 0


def test_the_batch_mates_of_a_bad_pass_get_their_results(pie, reference, x):
    start = 'subscription = message.subscribe("go")\nmessage.send("ready")\nwait(subscription)\n'
    good = [pie.launch(start + "return tops(ask(q, x))", x=x[n : n + 5]) for n in (0, 9)]
    bad = pie.launch(start + "ask(q, x)\nask(q, x, indices=[5])", x=x[:5])
    for run in (*good, bad):
        pie.engine.wait_for(events.MessageSent, run)
    pie('message.broadcast("go", "")')
    assert "output index 5" in pie.engine.finish(bad).failure.message
    for run, first in zip(good, (0, 9), strict=True):
        assert_tops(pie.value_of(run), reference.logits(x[first : first + 5])[-1:])
