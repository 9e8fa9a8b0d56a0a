"""The world of Pie 0.1.1."""

import numpy as np
import pytest

from tests.engine.api.pie.support import assert_tops


def test_forward_text_and_forward_continue_each_others_contexts(old, reference, x):
    first, again, second, third = old(
        """
        allocate.allocate_kv_pages(q, pages := [2**32 - 1, 0])
        forward_text.forward_text_no_output(q, 10, pages[:1], x[:10], list(range(10)), [[n + 1] for n in range(10)])
        result = wait(forward_text.forward_text(q, 2, pages, x[10:18], list(range(10, 18)), [], [7, 0, 7]))
        second = by_position(q, pages, 23, x[18:23], list(range(18, 23)), 2)
        return result.get(), result.get(), second, wait(forward_text.forward_text(q, 8, pages, x[23:24], [23], [[24]], [0])).get()
        """,
        x=x,
    )
    assert first == again
    assert {len(ids) for ids, _ in first + second} == {32}
    assert_tops(first + second + third, reference.logits(x[:24])[[17, 10, 17, 21, 22, 23]])


def by_position(positions):
    return np.array(positions)[None, :] <= np.array(positions)[:, None]


def test_forward_masks_by_position_so_equal_positions_see_each_other(old, reference, x):
    positions = [*range(6), 6, 7, 7, 3, 8]
    ours = old(
        "allocate.allocate_kv_pages(q, [0])\nby_position(q, [0], 6, x[:6], at[:6], 0)\nreturn by_position(q, [0], 11, x[6:11], at[6:], 5)",
        x=x,
        at=positions,
    )
    visible = by_position(positions)
    visible[:6, 6:] = False  # the first pass had ended
    assert_tops(ours, reference.logits(x[:11], positions, visible)[6:])


def test_a_long_pass_is_never_cut_between_inputs_that_see_each_other(old, reference, x):
    positions = [slot // 7 for slot in range(300)]
    script = "allocate.allocate_kv_pages(q, pages := list(range(19)))\nreturn by_position(q, pages, 300, x[:300], at, 60)"
    assert_tops(
        old(script, x=x, at=positions), reference.logits(x[:300], positions, by_position(positions))[-60:]
    )
    assert "300 inputs have to run in one batch; the limit is 256" in old.failure(script, x=x, at=[5] * 300)


def test_page_flags_hide_slots_from_forward_alone_and_from_then_on(old, reference, x):
    before, masked, text = old(
        """
        allocate.allocate_kv_pages(q, [0])
        allocate.allocate_embeds(q, list(range(100, 109)))
        input_text.embed_text(q, list(range(100, 108)), x[:8], list(range(8)))
        forward.forward(q, 8, [0], list(range(100, 108)), [108])
        forward.mask_kv_page(q, 0, [True, False, False])
        return (
            wait(output_text.get_next_token_distribution(q, [108, 108])).get(),
            by_position(q, [0], 9, x[8:9], [8], 1),
            wait(forward_text.forward_text(q, 9, [0], x[8:9], [8], [[9]], [0])).get(),
        )
        """,
        x=x,
    )
    visible = np.tri(9, dtype=bool)
    visible[8, 1:3] = False
    assert_tops(before + text, reference.logits(x[:9])[[7, 7, 8]])
    assert_tops(masked, reference.logits(x[:9], None, visible)[-1:])


def test_copied_slot_ranges_keep_their_keys_positions_and_flags(old, reference, x):
    text, positional = old(
        """
        allocate.allocate_kv_pages(q, [0, 1, 2, 3])
        forward_text.forward_text_no_output(q, 16, [0, 1, 2], x[:48], list(range(48)), [])
        forward.mask_kv_page(q, 2, [True, True, False])
        other = model.create_queue()
        allocate.copy_kv_page(other, 1, 3, 4, 0, 9)
        allocate.copy_kv_page(other, 2, 3, 2, 10, 3)
        allocate.copy_kv_page(other, 3, 3, 10, 9, 3)  # overlapping
        allocate.deallocate_kv_pages(q, [1, 2])
        text = forward_text.forward_text(q, 13, [0, 3], x[48:49], [48], [], [0])
        return wait(text).get(), by_position(q, [0, 3], 29, x[48:49], [48], 1)
        """,
        x=x,
    )
    visible = np.tri(49, dtype=bool)
    visible[48, 16:20] = visible[48, 29:34] = visible[48, 37:48] = False
    assert_tops(text, reference.logits(x[:49], None, visible)[-1:])
    visible[48, 34] = False
    assert_tops(positional, reference.logits(x[:49], None, visible)[-1:])


def test_ids_are_resolved_when_a_call_is_made_so_they_can_be_used_again_at_once(old, reference, x):
    ours = old(
        """
        results = []
        for first in (0, 7):
            allocate.allocate_kv_pages(q, [0])
            allocate.allocate_embeds(q, [0, 1, 2])
            input_text.embed_text(q, [0, 1], x[first : first + 2], [0, 1])
            forward.forward(q, 2, [0], [0, 1], [2])
            results.append(output_text.get_next_token_distribution(q, [2]))
            allocate.deallocate_kv_pages(q, [0, 0, 99])
        return [wait(result).get()[0] for result in results]
        """,
        x=x,
    )
    assert_tops(ours, [reference.logits(x[first : first + 2])[-1] for first in (0, 7)])


def test_exports_are_shared_with_0_2_guests_and_only_persistent_ones_outlive_their_run(
    old, pie, reference, x
):
    exporter = old.paused(
        """
        allocate.allocate_kv_pages(q, [5, 6, 7])
        forward_text.forward_text_no_output(q, 16, [5], x[:16], list(range(16)), [])
        allocate.export_kv_pages(q, [6, 7], "lasting", True)
        allocate.export_kv_pages(q, [5], "lasting", True)
        allocate.export_kv_pages(q, [5, 6], "passing", False)
        allocate.deallocate_kv_pages(q, [5, 6, 7])
        """,
        x=x,
    )
    assert old.engine.pages_used == 2
    assert "not persistent, and belongs to run" in old.failure('allocate.unexport_kv_pages(q, "passing")')
    ours = pie(
        """
        pages = common.import_resources(q, PAGE, "passing")[:1] + allocate(PAGE, 1)
        common.export_resources(q, PAGE, pages[1:], "newer")
        return tops(ask(q, x[16:18], pages, 16))
        """,
        x=x,
    )
    old.resume(exporter)
    listing, theirs = old(
        """
        listing = dict(allocate.get_all_exported_kv_pages(q))
        for number, name in enumerate(listing):
            allocate.import_kv_pages(q, [number], name)
            allocate.unexport_kv_pages(q, name)
        return listing, by_position(q, [0, 1], 19, x[18:19], [18], 1)
        """,
        x=x,
    )
    assert listing == {"lasting": 1, "newer": 1}
    assert_tops(ours + theirs, reference.logits(x[:19])[-2:])
    assert old.engine.pages_used == 0


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        ("allocate.allocate_kv_pages(q, [0])", "allocate-kv-pages: id 0 is already in use"),
        ("allocate.allocate_kv_pages(q, [1, 1])", "id 1 is already in use"),
        ("allocate.allocate_embeds(q, list(range(50001)))", "50001 more are needed"),
        ("allocate.copy_kv_page(q, 0, 0, 0, 9, 8)", "8 slots from offset 9 pass the end"),
        ("allocate.import_kv_pages(q, [1], 'none')", "no export of pages is called 'none'"),
        (
            "allocate.export_kv_pages(q, [0], 'e', False)\nallocate.import_kv_pages(q, [1, 2], 'e')",
            "2 ids for the 1 pages",
        ),
        ("input_text.embed_text(q, [0], [1, 2], [0])", "2 tokens and 1 positions for 1 embeds"),
        (
            "forward.forward(q, 0, [0], [0], [])",
            "forward: the last page's length must be from 1 to 16, not 0",
        ),
        ("forward.forward(q, 1, [0], [0, 0], [])", "too few for the pass's 2 inputs"),
        ("forward.forward(q, 1, [0], [1], [])", "embed 1 holds no token"),
        ("forward.forward(q, 1, [0], [0], [0, 1])", "2 output embeds for 1 inputs"),
        ("forward.mask_kv_page(q, 0, [True] * 17)", "17 flags for a page of 16"),
        ("output_text.get_next_token_distribution(q, [0])", "embed 0 holds no distribution"),
    ],
)
def test_a_wrong_call_ends_the_run_with_its_name_and_the_reason(old, mistake, reason):
    start = "allocate.allocate_kv_pages(q, [0])\nallocate.allocate_embeds(q, [0, 1])\ninput_text.embed_text(q, [0], [1], [0])"
    assert reason in old.failure(f"{start}\n{mistake}")
    assert old.engine.pages_used == 0
