"""Builds the event for a pass. Its caller adds the names of its steering, patches and given vectors."""

from engine.protocol.events import PassSubmitted
from engine.protocol.values import Priority, Site, WriteId
from engine.resources import masks, pages
from engine.scheduler.work import Pass


def submission(
    work: Pass,
    model: str,
    context: int,
    cache: pages.Slots | WriteId | None,
    priority: Priority,
    site: Site | None,
) -> PassSubmitted:
    """Returns the event. `cache` is the pass's slots, or only the last write if they form a plain chain."""
    inputs, start, spans = work.inputs, work.inputs.start, None
    tokens, positions = inputs.tokens.tolist(), inputs.positions.tolist()
    if cache is None or isinstance(cache, tuple):
        after = cache
    else:
        after, spans = cache.item(start - 1)[2:4] if start else None, pages.spans(cache[:start])
    first, after = positions[0], after if after and after[0] else None
    event = PassSubmitted(work.id, model, context, tokens, first, after, site, start, priority)
    event.spans, event.tiled = spans, list(work.tiled)
    if len(tokens) > 1 and positions != list(range(first, first + len(tokens))):
        event.positions = positions
    if work.sight:
        event.flips = masks.flips(work.sight, start, len(tokens), work.cuts)
    elif inputs.hidden:
        event.flips = [(0, [edge for each in inputs.hidden for edge in each])]
    if inputs.adapter:
        event.adapter = inputs.adapter[0].revision, inputs.adapter[1]
    if inputs.vectors:
        event.vectors = [vector.write for vector in inputs.vectors if vector and vector.write[0]]
    return event
