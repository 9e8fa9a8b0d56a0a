"""Builds the timeline's rows, and describes the intervals on them for tooltips."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from workbench.figures.data import Axis, Band, Stretches
from workbench.state.lines import line_of
from workbench.state.session.run_state import RunState
from workbench.state.session.session import Session
from workbench.state.spelling import counted, duration, label
from workbench.state.tokens.descriptions import steered_at
from workbench.state.traffic.activity import (
    PAGES,
    PAUSED,
    BatchRecord,
    Eviction,
    PassRecord,
    QueueState,
    Span,
)
from workbench.state.traffic.calls import ToolCallRecord, asking
from workbench.state.traffic.holdings import Shortage
from workbench.state.traffic.intervals import Intervals
from workbench.ui.panels.columns import title_of
from workbench.ui.panels.timeline.styles import ROW, STYLES, Kind

_MOST_HOLDERS = 8
# A kind has the same colour in every figure.
_COLOURS = "running", "evicted", "guest", "recomputed", "tool", "queued", "paused", "span", "no pages"


class Track(NamedTuple):
    """A model's batches, a run, or one of its queues."""

    title: str
    layers: dict[Kind, Intervals[Any]]
    run: RunState | None = None
    queue: QueueState | None = None
    model: str = ""

    @property
    def owner(self) -> QueueState | RunState | str:
        return self.queue or self.run or self.model

    def unfinished(self, session: Session) -> Iterator[tuple[Kind, float, Any]]:
        """What goes on at present, and since when."""
        scheduling = session.traffic.scheduling
        if not self.run:
            if self.model in scheduling.in_flight and session.live:
                yield "running", scheduling.in_flight[self.model][0], "The batch in flight"
            return
        activity = self.run.activity
        for queue in [self.queue] if self.queue else activity.queues.values() if activity.pending else ():
            if work := next(iter(queue.pending), None):
                batch = work.batch if isinstance(work, PassRecord) else None
                yield "queued", batch.end if batch else work.submitted, work
                if scheduling.is_running(work):
                    yield "running", scheduling.in_flight[queue.model][0], work
        if not self.queue:
            for what, since in activity.waits.items():
                yield "no pages" if what == PAGES else "paused", since, what
            yield from (("tool", call.event.time, call) for call in activity.open_calls.values())
            yield from (("span", since, span) for since, span in activity.open_spans.values())


def tracks_of(session: Session, unfolded: set[int], wanted: str) -> list[Track]:
    """The newest runs come first, each with those that it launched."""
    batches = session.traffic.scheduling.batches
    models = dict.fromkeys([*batches, *session.traffic.scheduling.in_flight])
    tracks = [Track(name, {"running": batches.get(name, Intervals())}, model=name) for name in models]
    for run in sorted(session.runs, key=lambda run: (-run.top.number, run.number)):
        if wanted.casefold() in title_of(run).casefold():
            own = run.activity
            passes: dict[Kind, Intervals[Any]] = {"queued": own.queued, "running": own.running}
            passes |= {"recomputed": own.recomputing, "evicted": own.evictions}
            layers: dict[Kind, Intervals[Any]] = {"paused": own.pauses, "tool": own.calls, **passes}
            layers |= {"span": own.spans, "guest": own.guest, "no pages": own.page_waits}
            tracks.append(Track(title_of(run), layers, run))
            if run.number in unfolded:
                tracks += (Track(queue.name, passes, run, queue) for queue in own.queues.values())
    return tracks


def stretches_of(session: Session, tracks: list[Track], low: float, high: float, now: float) -> Stretches:
    """Describes the tracks that have anything between two times as a figure."""
    origin, labels = session.runs[0].started, list[str]()
    bars: dict[Kind, list[tuple[float, float, float]]] = {kind: [] for kind in STYLES}
    for track in tracks:
        found = [
            (kind, since, now) for kind, since, _ in track.unfinished(session) if since < high and now > low
        ]
        for kind, layer in track.layers.items():
            times = layer.within(low, high, track.queue.id if track.queue else 0)[1]
            found += [(kind, start, end) for start, end in times.T.tolist()]
        for kind, start, end in found:
            bars[kind].append((len(labels), start - origin, end - origin))
        labels += [track.title] * bool(found)
    bands = [
        Band(
            kind,
            np.array(bars[kind]),
            _COLOURS.index(kind),
            style.top / ROW,
            (style.top + style.height) / ROW,
        )
        for kind, style in STYLES.items()
        if bars[kind]
    ]
    start = max(low - origin, 0) if high > origin else low - origin
    return Stretches(labels, bands, Axis("Time since the first run began, seconds", start, high - origin))


def describe_holders(session: Session, shortage: Shortage) -> str:
    """Says who held the pages of each pool. Runs that share a page each count it."""
    lines, time = [], shortage.time
    for pool in session.traffic.pools.values():
        if used := pool.holdings.used.at(time):
            holders = pool.holdings.at(time)
            parts = [f"{pages:,} by {title_of(run) if run else 'exports'}" for run, pages in holders]
            if len(parts) > _MOST_HOLDERS:
                parts[_MOST_HOLDERS:] = [f"fewer by each of {len(parts) - _MOST_HOLDERS:,} more"]
            if (unknown := used - sum(pages for _, pages in holders)) > 0:
                parts.append(f"{unknown:,} by runs whose pages the window does not follow")
            lines.append(
                f"{used:,} of {pool.info.pages:,} pages of {pool.info.name} were held: {', '.join(parts)}."
            )
    return f"At {time - session.runs[0].started:,.2f} s, " + (
        " ".join(lines) or "no pages are known to have been held."
    )


def describe(kind: Kind, item: Any, seconds: float) -> str:
    if isinstance(item, BatchRecord):
        tokens = counted(item.tokens, "token") + f" and {item.replayed:,} replayed" * bool(item.replayed)
        return f"Batch {item.number}: {counted(item.size, 'pass')}, {tokens}, {duration(seconds)}"
    if isinstance(item, PassRecord):
        facts = [item.queue.name, counted(item.size, "token"), f"{item.priority} priority"]
        facts += [line_of(item.site, item.queue.run.program)] if item.site else []
        facts += [steered_at(item.trace.steered)] if item.trace.steered else []
        facts += [f"patched at {', '.join(points)}"] if (points := item.trace.patched) else []
        facts += [f"reads {', '.join(points)}"] if (points := item.trace.event.reads) else []
        facts += [f"{item.again:,} computed again after an eviction"] if item.again else []
        facts += [f"its batches replayed {item.replayed:,} for recurrent states"] if item.replayed else []
        token, kind = item.token, "running" if kind == "recomputed" else kind
        picked = f"\nGave {label(token.piece)}" if token and token.source and token.pass_id == item.id else ""
        return f"Pass {item.id}, {kind} for {duration(seconds)}\n{' · '.join(facts)}{picked}"
    if isinstance(item, ToolCallRecord):
        return f"{asking(item.event)}\n{item.answer or f'Under way for {duration(seconds)}'}"
    if isinstance(item, Span):
        return f"{item.name}: {duration(seconds)}"
    if isinstance(item, Eviction):
        lost = f"{counted(item.event.pages, 'page')} with {counted(item.event.tokens, 'token')}"
        return f"The engine evicted {item.name}: {lost}\nClick to see who held the pages"
    if kind == "no pages":
        return f"One or more of its tasks wait for pages: {duration(seconds)}\nClick to see who held them"
    if kind == "guest":
        what = "The inferlet's own code"
    elif item is PAUSED:
        what = "Paused"
    else:
        what = f"Waits for {item}" if kind == "paused" else getattr(item, "name", item)
    return f"{what}: {duration(seconds)}"
