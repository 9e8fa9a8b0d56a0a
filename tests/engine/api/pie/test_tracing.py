"""Bare passes appear to viewers as contexts, forks and rewinds, with their distributions."""

import pytest

from workbench.state.session.session import Session

DRAW = """
def draw(queue, tokens, pages, start, temperature=0):
    step = build(queue, tokens, pages, start)
    forward.output_tokens(step, [len(tokens) - 1], temperature)
    return step.execute()
def drawn(result):
    return wait(result).get_tokens()
"""


def viewed(guest, script, **names):
    result = guest.run(script, **names)
    assert result.failure is None, result.failure.message
    session = Session()
    session.apply(result.events)
    return session.runs[0], result


def outline(run):
    """For each context: its parent, what it inherits, and its own tokens, negative if rewound."""
    return [
        (
            each.parent and each.parent.number,
            each.inherited,
            [-t.id if t.rewound else t.id for t in each.tokens],
        )
        for each in run.tree.branches
    ]


def test_tokens_drawn_by_the_engine_join_their_context_with_their_probabilities(pie, reference, x):
    script = "pages, tokens = allocate(PAGE, 2), x[:14]\nfor at in (0, 14, 15, 16):\n    tokens += drawn(draw(q, tokens[at:], pages, at))"
    run, _ = viewed(pie, DRAW + script, x=x)
    expected = x[:14] + reference.greedy(x[:14], 4)
    assert outline(run) == [(None, 0, expected)]
    tokens = run.tree.branches[0].tokens
    assert [token.origin for token in tokens] == ["text"] * 14 + ["generated"] * 4
    assert tokens[-1].probability == pytest.approx(reference.next_probs(expected[:-1]).max(), 1e-3)
    assert [(each.cached, each.size, each.token) for each in run.passes] == [
        (0, 14, tokens[14]),
        *((at, 1, tokens[at + 1]) for at in (14, 15, 16)),
    ]
    assert b"".join(token.piece for token in tokens).decode() == reference.tokenizer.decode(expected)


def test_a_guest_that_samples_for_itself_shows_its_choice_by_its_next_input(old, reference, x):
    run, _ = viewed(
        old,
        """
        allocate.allocate_kv_pages(q, [0])
        ((ids, _),) = by_position(q, [0], 5, x[:5], list(range(5)), 1)
        by_position(q, [0], 6, [ids[2]], [5], 0)
        """,
        x=x,
    )
    chosen, probs = run.tree.branches[0].tokens[5], reference.next_probs(x[:5])
    assert (chosen.id, chosen.origin, run.tree.generated) == (probs.argsort()[-3], "appended", 1)
    assert chosen.probability == pytest.approx(probs[chosen.id], 1e-3)


def test_forks_that_compute_a_page_again_and_draw_alike_are_still_separate(pie, reference, x):
    script = """
pages = allocate(PAGE, 4)
build(q, x[:20], pages).execute()
forks = [(model.create_queue(), [pages[0], own]) for own in pages[2:]]
results = [draw(queue, x[16:20], own, 16) for queue, own in forks]
for (queue, own), result, extra in zip(forks, results, (100, 200)):
    build(queue, drawn(result) + [extra], own, 20).execute()
"""
    (best,) = reference.greedy(x[:20], 1)
    assert outline(viewed(pie, DRAW + script, x=x)[0]) == [
        (None, 0, [*x[:20], best, 100]),
        (1, 20, [best, 200]),
    ]


def test_a_rollback_and_an_unused_draw_are_rewinds(pie, reference, x):
    script = """
pages = allocate(PAGE, 1)
drawn(draw(q, x[:6], pages, 0))
build(q, [100], pages, 6).execute()
build(q, [200], pages, 4).execute()
"""
    (best,) = reference.greedy(x[:6], 1)
    assert outline(viewed(pie, DRAW + script, x=x)[0]) == [
        (None, 0, [*x[:4], -x[4], -x[5], -best, -100, 200])
    ]


def test_a_draft_tree_is_a_tree_and_scored_inputs_show_their_probabilities(pie, reference, x):
    script = """
        pages = allocate(PAGE, 1)
        build(q, x[:5], pages).execute()
        tops(ask(q, [x[5], x[6], 200], pages, 5, [5, 6, 6], [[6], [7], [6, 1, 1]], indices=range(3)))
    """
    run, _ = viewed(pie, script, x=x)
    assert outline(run) == [(None, 0, x[:7]), (1, 6, [200])]
    assert run.tree.branches[0].tokens[6].distribution.probs[0] == pytest.approx(
        reference.next_probs(x[:6]).max(), 1e-3
    )


def test_imported_pages_and_embeddings_are_shown_as_what_they_are(pie, x):
    pie('build(q, x[:9], allocate(PAGE, 1)).execute()\ncommon.export_resources(q, PAGE, [0], "shown")', x=x)
    run, _ = viewed(
        pie,
        """
        pages, vectors = common.import_resources(q, PAGE, "shown"), allocate(EMBEDDING, 1)
        common.release_exported_resources(q, PAGE, "shown")
        step = build(q, [100], pages, 9)
        forward.output_embeddings(step, vectors, [0])
        step.execute()
        forward.input_embeddings(step, vectors, [10])
        forward.kv_cache(step, pages, 11)
        step.execute()
        """,
    )
    assert outline(run) == [(None, 0, [*x[:9], 100, -1])]
    tokens = run.tree.branches[0].tokens
    assert ([token.origin for token in tokens[8:10]], tokens[10].piece.decode()) == (
        ["imported", "text"],
        "‹embedding›",
    )


def test_forks_that_come_one_after_another_and_give_their_pages_back_are_no_rewinds(pie, x):
    script = """
        prefix = allocate(PAGE, 2)
        build(q, x[:20], prefix).execute()
        for token in (100, 200, 300):
            own = allocate(PAGE, 1)
            tops(ask(q, [*x[16:20], token, token], prefix[:1] + own, 16))
            common.deallocate_resources(q, PAGE, own)
    """
    assert outline(viewed(pie, script, x=x)[0]) == [
        (None, 0, [*x[:20], 100, 100]),
        (1, 20, [200] * 2),
        (1, 20, [300] * 2),
    ]


def test_a_rollback_to_a_page_border_is_a_rewind(pie, x):
    script = "pages = allocate(PAGE, 3)[::-2]\nbuild(q, x[:18], pages).execute()\nbuild(q, [100], pages, 16).execute()"
    assert outline(viewed(pie, script, x=x)[0]) == [(None, 0, [*x[:16], -x[16], -x[17], 100])]
