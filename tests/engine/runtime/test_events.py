from engine.protocol import events, wire
from workbench.state.session.session import Session
from workbench.state.spelling import label

FORKS = """
    ctx = inferlet.Context()
    ctx.fill("The capital of France is")
    left, right = ctx.fork(), ctx.fork()
    await asyncio.gather(
        left.generate(3, temperature=0),
        right.generate(3, temperature=0),
    )
    right.rewind(2)
    right.append((await right.distribution()).ids[1])
    await asyncio.gather(left.distribution(), right.distribution())
    return left.tokens, right.tokens
"""


def test_events_are_numbered_without_holes_and_lead_back_to_the_launch(engine):
    result = engine.do(FORKS)
    assert [event.seq for event in engine.events] == list(range(1, len(engine.events) + 1))
    event = result.of(events.TokenChosen)[-1]
    while event.cause:
        assert engine.events[event.cause - 1].time <= event.time
        event = engine.events[event.cause - 1]
    assert event.command == "Launch"


def test_tokens_and_passes_know_their_line_and_task_under_gather(engine):
    result = engine.do(FORKS)
    chosen = {(event.context, event.site.line, event.task) for event in result.of(events.TokenChosen)}
    _, left, right = (event.context for event in result.of(events.ContextOpened))
    assert chosen == {(left, 7, 2), (right, 8, 3)}
    assert [event.site.line for event in result.of(events.PassSubmitted)] == [5, 7, 8, 7, 8, 11, 12, 12]


def test_write_ids_alone_rebuild_each_context_and_keep_equal_forks_apart(engine):
    result = engine.do(FORKS)
    passes = {event.pass_id: event for event in result.of(events.PassSubmitted)}

    def history(write):
        if write is None:
            return []
        event = passes[write[0]]
        return history(event.after) + [(event.pass_id, token) for token in event.tokens[: write[1] + 1]]

    left, right = (history((pass_id, 0)) for pass_id in list(passes)[-2:])
    assert [[token for _, token in branch] for branch in (left, right)] == result.value
    assert left[:5] == right[:5]
    assert left[5][1] == right[5][1]
    assert left[5][0] != right[5][0]


def test_the_folded_state_matches_what_the_guest_saw(engine, reference):
    result = engine.do(FORKS)
    session = Session()
    session.apply(wire.decode_events(wire.encode(engine.events[result.events[0].seq - 1 :])))
    root, *forks = session.runs[0].tree.branches
    kept = [[token.id for token in root.tokens + fork.tokens if not token.rewound] for fork in forks]
    assert kept == result.value
    picked = forks[1].tokens[-1]
    assert abs(picked.probability - reference.next_probs(kept[1][:-1])[picked.id]) < 1e-4
    assert b"".join(token.piece for token in root.tokens) == b"The capital of France is"


def test_spaces_line_ends_and_partial_characters_are_visible_and_distinct():
    pieces = [b" a", b"\n", b"\t", b"\xea\xb1", "\u200d".encode(), "\xa0".encode(), "거".encode(), b""]
    assert [label(piece) for piece in pieces] == [
        "·a",
        "↵",
        "→",
        "‹EA›‹B1›",
        "‹U+200D›",
        "‹U+00A0›",
        "거",
        "∅",
    ]
