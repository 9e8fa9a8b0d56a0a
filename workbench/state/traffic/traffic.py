"""Routes each event to the parts of the traffic that it concerns."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from engine.protocol import events
from engine.protocol.values import ModelInfo
from workbench.state.tokens.branches import Branch, Token
from workbench.state.tokens.token_tree import TokenTree
from workbench.state.tokens.traces import Traces
from workbench.state.traffic.activity import (
    MODULE,
    PAUSED,
    ActiveRun,
    Eviction,
    PassRecord,
    QueueState,
    Span,
    Tally,
)
from workbench.state.traffic.findings import Findings
from workbench.state.traffic.history import History
from workbench.state.traffic.messages import Messages
from workbench.state.traffic.pools import PoolState
from workbench.state.traffic.scheduling import Scheduling

_REVIEW_SECONDS = 1.0
_KEPT_FIRSTS = 1000
_SWEPT_TOGETHER = 16  # Runs are purged in groups, because a purge reads every page and message.
# An import blocks the whole guest. If no module is found, only the guest's next event shows the wait's end.
_AFTER_IMPORT = {
    *(events.ModuleRead, events.ModuleWanted, events.ToolCalled, events.Output, events.MessageSent),
    *(events.ContextOpened, events.PassSubmitted, events.RunWaiting, events.SubscriptionChanged),
    *(events.Broadcast, events.RunPaused, events.Logged),
}


class Traffic:
    def __init__(
        self, runs: Sequence[ActiveRun], live: Mapping[int, ActiveRun], models: Mapping[str, ModelInfo]
    ) -> None:
        self.runs, self.models, self.traces = runs, models, Traces()
        self.scheduling, self.messages, self.findings = Scheduling(), Messages(), Findings()
        self.pools: dict[str, PoolState] = {}
        self.tally, self.history = Tally(), History()
        self.time = 0.0  # This is the time of the last event.
        self.edition = 0
        self._live = live
        self._reviewed = 0.0
        self._unlisted: set[ActiveRun] = set()
        self._of_runs: dict[type, Callable[[Any, ActiveRun], None]] = {
            events.PassSubmitted: self._submit,
            events.ContextOpened: self._open,
            events.ContextClosed: self._close,
            events.PagesChanged: self._change_pages,
            events.ContextEvicted: self._evict,
            events.CommandQueued: self._queue,
            events.PriorityChanged: self._change_priority,
            events.GuestRan: self._guest_ran,
            events.SpanOpened: self._open_span,
            events.SpanClosed: self._close_span,
            events.RunWaiting: lambda event, run: run.activity.wait("a message", event.waiting, event.time),
            events.RunBlocked: self._block,
            events.RunPaused: lambda event, run: run.activity.wait(PAUSED, True, event.time),
            events.RunResumed: lambda event, run: run.activity.wait(PAUSED, False, event.time),
            events.ToolCalled: self.messages.call,
            events.ToolReturned: self.messages.answer,
            events.ModuleWanted: lambda event, run: run.activity.wait(MODULE, True, event.time),
            events.MailPosted: self._post,
            events.SubscriptionChanged: self.messages.subscribe,
            **dict.fromkeys(
                (events.MessageSent, events.MessageReceived, events.BlobSent, events.BlobReceived),
                self.messages.mail,
            ),
        }
        self._of_any: dict[type, Callable[[Any, ActiveRun | None], None]] = {
            events.BatchStarted: lambda event, _: self.scheduling.start(event),
            events.BatchRan: self._batch_ran,
            events.CommandEnded: lambda event, _: self.scheduling.end_command(event),
            events.ResourcesChanged: self._change_resources,
            events.PrefixesForgotten: self._forget_prefixes,
            events.StatesChanged: self._change_states,
            events.Broadcast: self._broadcast,
            events.MessageDropped: self._drop,
            events.StoreChanged: lambda event, _: self.messages.write_store(event),
            events.ModelLoaded: self._load,
            events.ModelUnloaded: self._unload,
            events.EnginePaused: self._pause_engine,
        }

    def apply(self, event: events.Event, run: ActiveRun | None) -> None:
        self.time = event.time
        self.edition += 1
        if run and MODULE in run.activity.waits and type(event) in _AFTER_IMPORT:
            run.activity.end_import(event.time)
        if handler := self._of_any.get(type(event)):
            handler(event, run)
        elif run and (own := self._of_runs.get(type(event))):
            own(event, run)

    def review(self, now: float) -> None:
        """Updates what shows only as time passes. Call it before each event, and periodically without any."""
        if now >= self._reviewed + _REVIEW_SECONDS and self._live and not self.scheduling.paused:
            self._reviewed = now
            for run in self._live.values():
                run.note_wait("pages", run.activity.is_starved(now))
            self.findings.review(now, list(self._live.values()), self.pools.values(), self.scheduling)

    def new_tree(self, run: ActiveRun) -> TokenTree:
        return TokenTree(run, self.models, self.traces, partial(self._pick, run))

    def forget_engine(self) -> None:
        self.traces = Traces()
        for part in (self.scheduling, self.messages, self.findings):
            part.forget_engine()
        self.pools.clear()
        self.edition += 1

    def forget_run(self, run: ActiveRun) -> None:
        """Purges an unlisted run. One leftover pass would keep it and all runs of its batches in memory."""
        self._unlisted.add(run)
        if len(self._unlisted) >= _SWEPT_TOGETHER:
            for part in (self.scheduling, self.messages, self.findings):
                part.forget_runs(self._unlisted)
            for pool in self.pools.values():
                pool.forget_runs(self._unlisted)
            self._unlisted.clear()
            self.edition += 1

    def end(self, run: ActiveRun, time: float) -> None:
        for record in self.scheduling.abandon(run):
            if pool := self.pools.get(record.queue.model):
                pool.drop(record, time)
        self.findings.end(run, time)
        run.activity.end(time)

    def queue(self, run: ActiveRun, number: int, model: str, branch: Branch | None = None) -> QueueState:
        queues = run.activity.queues
        if number not in queues:
            name = f"context {branch.number}" if branch else f"queue {len(run.activity.bare_queues) + 1}"
            queues[number] = QueueState(run, number, name, model, branch)
            if not branch:
                run.activity.bare_queues.append(queues[number])
        return queues[number]

    def _submit(self, event: events.PassSubmitted, run: ActiveRun) -> None:
        if not (branch := run.tree.by_id.get(event.queue)):  # It is unknown only after a gap.
            return
        trace, pool, tally = run.tree.submit(event), self.pools.get(event.model), run.activity.tally
        queue = self.queue(run, event.lane or event.queue, event.model, None if event.lane else branch)
        last = trace.inputs[-1] if event.reused and event.tokens else branch.tip
        facts = len(event.tokens), event.cached, event.site, event.time, last
        record = PassRecord(event.pass_id, len(run.passes), branch, *facts, trace, queue, event.priority)
        run.passes.append(record)
        if event.pages:
            queue.pages = (*queue.pages[: event.pages[0]], *event.pages[1])
        record.pages, queue.first, queue.last = queue.pages, queue.first or record, record
        queue.count, queue.evicted = queue.count + (not event.reused), False
        run.note_work(event.time)
        # What a context gets back after an eviction has been counted before.
        saved, reused = _saved(record), (record.size - event.again) * event.reused
        for each in (tally, self.tally):
            each.saved += saved + reused
            each.reused += reused
            each.again += record.again
        if pool:
            pool.write(record)
        if not event.reused:
            self.scheduling.submit(record)
        self.findings.submit(record)

    def _evict(self, event: events.ContextEvicted, run: ActiveRun) -> None:
        if queue := run.activity.queues.get(event.context):  # A summary has no queues.
            queue.evicted = True
        eviction = Eviction(event, queue.name if queue else "a context")
        run.activity.evictions.add(event.time, event.time, eviction, event.context)
        run.activity.evicted_pages += event.pages
        self.findings.evicted(run, event.time)

    def _forget_prefixes(self, event: events.PrefixesForgotten, _: object) -> None:
        if pool := self.pools.get(event.model):
            pool.uncache(event.pages, event.time)

    def _change_states(self, event: events.StatesChanged, _: object) -> None:
        if pool := self.pools.get(event.model):
            pool.keep_states(event.pages)

    def _pick(self, run: ActiveRun, token: Token) -> None:
        before = token.previous
        token.delayed = bool(before and before.time < run.activity.resumed)
        if record := run.find_pass(token.pass_id):
            record.token = token
        self.findings.picked(run, token, record)
        if token.origin == "scored":
            return
        follows = before and before.source and before.kind != "prompt" and not token.delayed
        gap = token.time - before.time if before and follows else None
        first = not run.activity.tally.picked and run.passes
        for tally in (run.activity.tally, self.tally):
            tally.note_pick(token.time, gap)
            if first:
                tally.firsts = [*tally.firsts[-_KEPT_FIRSTS:], token.time - run.passes[0].submitted]
        self.history.at(token.time).picked += 1

    def _open(self, event: events.ContextOpened, run: ActiveRun) -> None:
        """Gives a fork its parent's pages. A context that the engine only traces has no queue or pages."""
        parent, pool = run.activity.queues.get(event.parent or 0), self.pools.get(event.model)
        if parent and pool:
            queue = self.queue(run, event.context, event.model, run.tree.branches[-1])
            queue.priority = parent.priority
            pool.set_pages(queue, 0, parent.pages, event.time)

    def _close(self, event: events.ContextClosed, run: ActiveRun) -> None:
        if queue := run.activity.queues.get(event.context):
            queue.closed = True

    def _change_pages(self, event: events.PagesChanged, run: ActiveRun) -> None:
        if pool := self.pools.get(event.model):
            queue = self.queue(run, event.context, event.model, run.tree.by_id.get(event.context))
            pool.set_pages(queue, event.keep, event.added, event.time)
            pool.cached.update(filter(None, [event.reusable]))
            pool.note_used(event.used, event.time)
            self._note_pages(event.time)

    def _change_resources(self, event: events.ResourcesChanged, run: ActiveRun | None) -> None:
        if pool := self.pools.get(event.model):
            pool.apply(event, run)
            self._note_pages(event.time)

    def _note_pages(self, time: float) -> None:
        self.history.note_pages(time, sum(pool.used for pool in self.pools.values()))

    def _load(self, event: events.ModelLoaded, _: object) -> None:
        self.pools[event.model.name] = PoolState(event.model)

    def _unload(self, event: events.ModelUnloaded, _: object) -> None:
        self.pools.pop(event.name, None)
        self._note_pages(event.time)

    def _pause_engine(self, event: events.EnginePaused, _: object) -> None:
        self.scheduling.paused = event.paused
        for run in self._live.values():
            run.activity.resumed = event.time

    def _queue(self, event: events.CommandQueued, run: ActiveRun) -> None:
        queue = self.queue(run, event.queue, event.model, run.tree.by_id.get(event.queue))
        self.scheduling.queue(event, queue)
        if pool := self.pools.get(event.model):
            for source, target, count in [event.copy] if event.copy else event.moves:
                pool.copy(source, target, count, run, event.time)
                if event.moves:  # Moves come in order, so the last one into a page sets its fill.
                    pool.page(target // pool.info.page_size).filled = target % pool.info.page_size + count

    def _change_priority(self, event: events.PriorityChanged, run: ActiveRun) -> None:
        if queue := run.activity.queues.get(event.queue):
            queue.priority = event.priority
            for work in queue.pending:
                work.priority = event.priority

    def _batch_ran(self, event: events.BatchRan, _: object) -> None:
        batch, second = self.scheduling.ran(event), self.history.at(event.time)
        second.batches += 1
        second.passes += batch.size
        for record, size in batch.passes:
            record.queue.run.activity.worked = event.time
            for tally in (record.queue.run.activity.tally, self.tally):
                tally.computed += size
                tally.passes += 1
                tally.batch_mates += batch.size
        runs = {record.queue.run: record for record, _ in batch.passes}
        for tally in (self.tally, *(run.activity.tally for run in runs)):
            tally.batch_tokens += batch.tokens
            tally.replayed += batch.replayed
        for record in runs.values() if batch.replayed else ():
            self.findings.replayed(record, event.time)

    def _guest_ran(self, event: events.GuestRan, run: ActiveRun) -> None:
        run.activity.guest.add(event.time - event.seconds, event.time, None)
        self.findings.guest_ran(run, event.unbroken, event.time)

    def _open_span(self, event: events.SpanOpened, run: ActiveRun) -> None:
        run.activity.open_spans[event.seq] = event.time, Span(event.name, event.site)

    def _close_span(self, event: events.SpanClosed, run: ActiveRun) -> None:
        if opened := run.activity.open_spans.pop(event.cause or 0, None):
            run.activity.spans.add(opened[0], event.time, opened[1])

    def _block(self, event: events.RunBlocked, run: ActiveRun) -> None:
        what = {"blob": "a blob", "reader": "its results to be read"}.get(event.on, f"free {event.on}")
        run.activity.wait(what, event.blocked, event.time)
        if event.on == "pages":
            run.note_wait("pages", run.activity.is_starved(event.time))

    def _post(self, _: events.MailPosted, run: ActiveRun) -> None:
        run.activity.unread += 1
        run.activity.posted = True

    def _broadcast(self, event: events.Broadcast, run: ActiveRun | None) -> None:
        message = self.messages.broadcast(event, run)
        if self.findings.found:
            self.findings.woken(message.receivers)

    def _drop(self, event: events.MessageDropped, run: ActiveRun | None) -> None:
        message = self.messages.drop(event, run)
        if event.reason == "no subscriber":
            self.findings.unheard(message)
        elif run:
            self.findings.dropped(run, event, message)


def _saved(record: PassRecord) -> int:
    """Counts a pass's cached tokens, if another context continued from them or another run computed them."""
    after, branch = record.trace.after, record.branch
    new, branch.has_run = not branch.has_run, True
    if not after:
        return 0
    other, after.trace.heir = after.trace.heir, branch
    # The last input does not count, since a fork with another view runs it again.
    taken = after.row < len(after.trace.inputs) - 2 or after.trace.event.run != branch.run.id
    return record.cached if (new and taken) or other not in (None, branch) else 0
