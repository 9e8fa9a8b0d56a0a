"""Exports the traffic in Chrome's trace format, which Perfetto opens."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from workbench.state.spelling import label
from workbench.state.traffic.activity import ActiveRun, waiting_for
from workbench.state.traffic.traffic import Traffic

Entry = dict[str, Any]

_ENGINE, _GUEST, _MAIL = 0, 0, 1  # These are the engine's process id and each run's two thread ids.


class _Trace:
    def __init__(self, origin: float) -> None:
        self.origin = origin
        self._ids = itertools.count(1)

    def at(self, phase: str, name: str, time: float, pid: int, tid: int, **more: Any) -> Entry:
        microseconds = round((time - self.origin) * 1e6, 1)
        return {"ph": phase, "name": name, "ts": microseconds, "pid": pid, "tid": tid, **more}

    def slice(self, name: str, start: float, end: float, pid: int, tid: int, **args: Any) -> Entry:
        return self.at("X", name, start, pid, tid, dur=round((end - start) * 1e6, 1), args=args)

    def overlapping(self, kind: str, name: str, start: float, end: float, pid: int) -> list[Entry]:
        """Returns an async begin and end. Unlike the slices of a thread, such pairs need not nest."""
        number = {"local": hex(next(self._ids))}
        ends = ("b", start), ("e", end)
        return [self.at(phase, name, time, pid, _GUEST, cat=kind, id2=number) for phase, time in ends]

    def arrow(self, name: str, time: float, sender: int, receiver: int) -> list[Entry]:
        flow = {"cat": "message", "id": next(self._ids)}
        return [
            self.at("s", name, time, sender, _MAIL, **flow),
            self.at("f", name, time, receiver, _MAIL, bp="e", **flow),
        ]


def _name(what: str, name: str, pid: int, tid: int = 0) -> Entry:
    return {"ph": "M", "name": f"{what}_name", "pid": pid, "tid": tid, "args": {"name": name}}


def _run(trace: _Trace, run: ActiveRun) -> Iterator[Entry]:
    pid, activity = run.number, run.activity
    yield _name("process", f"#{run.number} {run.name or run.program}", pid)
    yield from (_name("thread", name, pid, tid) for tid, name in ((_GUEST, "guest"), (_MAIL, "messages")))
    for queue in list(activity.queues.values()):
        yield _name("thread", queue.name, pid, queue.id + _MAIL)
    busy: dict[int, float] = {}
    for start, end, record in activity.running:
        tid = record.queue.id + _MAIL
        if busy.get(tid) != end:  # Passes of one queue may share a batch, which gets one slice.
            site = record.site
            facts = {
                "tokens": record.size,
                "cached": record.cached,
                "line": site and site.line,
                "file": site and site.file,
            }
            token = record.token and label(record.token.piece)
            name = record.name + " (computes again)" * bool(record.again)
            yield trace.slice(
                name, start, end, pid, tid, **facts, token=token, again=record.again, replayed=record.replayed
            )
        busy[tid] = end
    for record in run.passes[:]:
        if record.reused:
            name, tid = f"{record.name} (reused)", record.queue.id + _MAIL
            yield trace.at("i", name, record.submitted, pid, tid, s="t", args={"tokens": record.size})
    for time, _, (event, _) in activity.evictions:
        lost = {"tokens": event.tokens, "pages": event.pages}
        yield trace.at("i", "evicted", time, pid, event.context + _MAIL, s="t", args=lost)
    yield from (trace.slice("guest", start, end, pid, _GUEST) for start, end, _ in activity.guest)
    for start, end, _ in activity.queued:
        yield from trace.overlapping("queued", "queued", start, end, pid)
    for start, end, span in activity.spans:
        yield from trace.overlapping("span", span.name, start, end, pid)
    for start, end, call in activity.calls:
        yield from trace.overlapping("tool", call.event.name, start, end, pid)
    for start, end, what in (*activity.pauses, *activity.page_waits):
        yield from trace.overlapping("pause", waiting_for(what), start, end, pid)


def chrome_trace(traffic: Traffic, runs: Sequence[ActiveRun] | None = None) -> bytes:
    """Returns a trace of `runs`, or of all. Any other run passes for the client, and only where it has sent
    one of them a message. It may be called on another thread.
    """
    runs = traffic.runs[:] if runs is None else runs
    pids: dict[ActiveRun | None, int] = {run: run.number for run in runs}
    until = max((run.ended or traffic.time for run in runs), default=0)
    trace = _Trace(min((run.started for run in runs), default=0))
    entries = [_name("process", "engine", _ENGINE), _name("thread", "client", _ENGINE, _MAIL)]
    for tid, (model, batches) in enumerate(list(traffic.scheduling.batches.items()), _MAIL + 1):
        ours = [batch for batch in batches if any(record.queue.run in pids for record, _ in batch[2].passes)]
        entries += [_name("thread", model, _ENGINE, tid)] * bool(ours)
        for start, end, each in ours:
            name = f"batch {each.number}" + " (replays)" * bool(each.replayed)
            counts = {"passes": each.size, "tokens": each.tokens, "replayed": each.replayed}
            entries.append(trace.slice(name, start, end, _ENGINE, tid, **counts))
    for run in runs:
        entries += _run(trace, run)
    for message in list(traffic.messages.log):
        if pids.keys().isdisjoint((message.sender, *message.receivers)):
            continue
        sender = pids.get(message.sender, _ENGINE)
        receivers = [pids.get(run, _ENGINE) for run in message.receivers if run is None or run in pids]
        name = message.kind if message.topic is None else f"{message.kind} {message.topic}"
        for pid in {sender, *receivers}:
            entries.append(trace.slice(name, message.time, message.time, pid, _MAIL, text=message.text))
        for receiver in set(receivers) - {sender}:
            entries += trace.arrow(name, message.time, sender, receiver)
    for second in list(traffic.history.seconds):
        if not trace.origin - 1 <= second.time <= until:
            continue
        time = max(second.time, trace.origin)
        for name, value in (("tokens a second", second.picked), ("pages", second.pages)):
            entries.append(trace.at("C", name, time, _ENGINE, 0, args={"value": value}))
    return msgspec.json.encode({"traceEvents": entries, "displayTimeUnit": "ms"})
