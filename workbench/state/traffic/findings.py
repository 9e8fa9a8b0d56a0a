"""Looks for the usual ways in which inferlets waste time or get stuck. docs/traffic.md gives the rules."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from engine.protocol.events import MessageDropped
from engine.protocol.values import BUFFERED
from workbench.state.spelling import counted, dropped
from workbench.state.tokens.branches import Branch, Token
from workbench.state.traffic.activity import MODULE, PAGES, ActiveRun, PassRecord, QueueState
from workbench.state.traffic.holdings import Shortage
from workbench.state.traffic.messages import Message
from workbench.state.traffic.pools import Page, PoolState, is_evictable, run_of
from workbench.state.traffic.scheduling import Scheduling

Evidence = PassRecord | Page | Message | Shortage | float  # A float is a time.

KEPT_FINDINGS, _KEPT_PREFIXES = 500, 50_000
_PREFIX_STEP, _PREFIX_TOKENS = 16, 48
_SERIAL_FORKS, _SERIAL_PASSES = 3, 4
_IDLE_PAGES, _IDLE_SECONDS, _IDLE_BATCHES = 4, 5.0, 5
_REPLAYED_TOKENS, _REPLAYED_SHARE = 512, 1 / 3
_GREEDY_SECONDS, _STUCK_SECONDS, _SHORT_SECONDS = 1.0, 2.0, 2.0
_EXHAUSTED = "the KV pool is exhausted"  # The engine says this in every refusal of pages.
_MORE_ROOM = "Run fewer contexts at once, or load the model with a larger pool (--kv-tokens)."


@dataclass(eq=False)
class Finding:
    title: str
    run: ActiveRun
    text: str
    advice: str
    evidence: Evidence
    time: float
    count: int = 1


class Findings:
    def __init__(self) -> None:
        self.found: dict[Hashable, Finding] = {}
        self.edition = 0
        self._prefixes: dict[int, PassRecord] = {}  # This maps a prefix's hash to the pass that computed it.
        self._digests: dict[int, int] = {}  # This maps a prefill to the hash of all tokens up to its end.
        self._forks: dict[tuple[Branch, int], list[QueueState]] = {}

    def forget_engine(self) -> None:
        self._digests.clear()

    def forget_runs(self, runs: set[ActiveRun]) -> None:
        self.found = {key: each for key, each in self.found.items() if each.run not in runs}
        self._prefixes = {key: each for key, each in self._prefixes.items() if each.queue.run not in runs}
        self.edition += 1

    def end(self, run: ActiveRun, time: float) -> None:
        self._forks = {key: queues for key, queues in self._forks.items() if key[0].run is not run}
        if run.failure and _EXHAUSTED in run.failure.message:
            text = "It failed, because the engine could not free the pages that it needed."
            advice = (
                "Load the model with a larger pool (--kv-tokens). The engine cannot take back exports, raw "
                "pages, or the pages of contexts that are hidden, steered or adapted."
            )
            last = Shortage(max(run.activity.lacked, run.activity.worked) or time)
            self._note(run, Finding("A short pool: a failed run", run, text, advice, last, time))

    def evicted(self, run: ActiveRun, time: float) -> None:
        pages = counted(run.activity.evicted_pages, "page")
        text = f"Its contexts had to give up {pages}. Their tokens are computed again when they are needed."
        finding = Finding("A short pool: evictions", run, text, _MORE_ROOM, Shortage(time), time)
        self._note(run, finding, adds=1)

    def replayed(self, record: PassRecord, time: float) -> None:
        run, title = record.queue.run, "Replays take much of the work"
        tally = run.activity.tally
        share = tally.replayed / (tally.replayed + tally.batch_tokens)
        if (tally.replayed >= _REPLAYED_TOKENS and share >= _REPLAYED_SHARE) or (title, run) in self.found:
            text = (
                f"Its batches ran {tally.replayed:,} earlier tokens again to rebuild recurrent states. "
                f"That is {share:.0%} of their tokens."
            )
            advice = (
                "A hybrid model replays from the last checkpoint after a rewind, and when its state slots run short. "
                "Rewind less often, keep fewer contexts going at once, or get more slots with a larger pool (--kv-tokens)."
            )
            self._note(run, Finding(title, run, text, advice, record, time))

    def dropped(self, run: ActiveRun, event: MessageDropped, message: Message) -> None:
        advice = "The run ended, or closed its subscription, before it had read them."
        if event.reason == "buffer full":
            advice = f"A subscription keeps {BUFFERED} unread messages. Read them sooner, or send fewer."
        key, count = (run, event.topic, event.reason), event.count
        earlier = self.found.get(("Dropped messages", key))
        text = dropped(MessageDropped(event.topic, count + (earlier.count if earlier else 0), event.reason))
        self._note(
            key, Finding("Dropped messages", run, text, advice, message, event.time, count), adds=count
        )

    def submit(self, record: PassRecord) -> None:
        queue = record.queue
        if record.size >= _PREFIX_STEP:
            self._check_prefix(record)
        if record.reused or queue.run.activity.lacked:  # A short pool makes forks take turns.
            return
        if queue.count == _SERIAL_PASSES and queue.branch and queue.branch.parent:
            siblings = self._forks.setdefault((queue.branch.parent, queue.branch.inherited), [])
            self._check_forks(queue, siblings)

    def picked(self, run: ActiveRun, token: Token, record: PassRecord | None) -> None:
        if _ends_in_own_space(token.previous) and not _is_aside(run):
            text = (
                f"The text before token {token.position:,} of context {token.branch.number} ends in a space."
            )
            advice = (
                "Most words' tokens begin with their own space, so the model expects no word after a lone one. "
                "Leave the space out, or pass heal=True to generate()."
            )
            finding = Finding(
                "A prompt that ends in a space", run, text, advice, record or token.time, token.time
            )
            self._note(run, finding, adds=1)

    def guest_ran(self, run: ActiveRun, unbroken: float, time: float) -> None:
        if unbroken >= _GREEDY_SECONDS:
            text = f"Its own code has run for {unbroken:.1f} s without waiting for anything."
            advice = "Its other tasks stand still meanwhile. Await asyncio.sleep(0) in long loops."
            self._note(run, Finding("An inferlet that never yields", run, text, advice, time, time))

    def unheard(self, message: Message) -> None:
        if run := message.sender:
            text = f"Nobody subscribed to {message.topic!r} when it was sent."
            advice = "Nothing is kept for later subscribers. Subscribe first, or use the store."
            finding = Finding("A broadcast that nobody heard", run, text, advice, message, message.time)
            self._note((run, message.topic), finding, adds=1)

    def woken(self, runs: Iterable[ActiveRun | None]) -> None:
        for run in runs:
            if self.found.pop(("Runs waiting on each other", run), None):
                self.edition += 1

    def review(
        self, now: float, live: list[ActiveRun], pools: Iterable[PoolState], scheduling: Scheduling
    ) -> None:
        """Looks for the problems that show only as time passes."""
        self._check_stuck(now, live)
        for run in live:
            self._check_page_wait(now, run)
        for pool in pools:
            batches = scheduling.batches.get(pool.info.name)
            if batches and len(batches.within(now - _IDLE_SECONDS, now)[0]) >= _IDLE_BATCHES:
                self._check_idle(now, pool, live)

    def _note(self, key: Hashable, finding: Finding, adds: int = 0) -> None:
        if old := self.found.get((finding.title, key)):
            old.text, old.count = finding.text, old.count + adds
        else:
            if len(self.found) >= KEPT_FINDINGS:
                del self.found[next(iter(self.found))]
            self.found[finding.title, key] = finding
        self.edition += 1

    def _check_prefix(self, record: PassRecord) -> None:
        event, after, run = record.trace.event, record.trace.after, record.queue.run
        digest = None if event.cached else 0
        if after and after.row == len(after.trace.inputs) - 1 and record.trace.depth == event.cached:
            digest = self._digests.get(after.trace.event.pass_id)
        if digest is None or event.flips != [] or event.spans or event.positions or event.vectors:
            return
        if event.patches or event.given or event.reads:  # The prefix cache cannot serve such a pass.
            return
        if len(self._digests) + len(self._prefixes) > _KEPT_PREFIXES:
            self._digests.clear()
            self._prefixes.clear()
        repeated, first = 0, None
        # The program cannot help it if the engine computes these again: evicted tokens, and a fork's shared ones.
        excused = event.cached + max(event.again, record.branch.inherited - event.position, 0)
        conditions = event.model, event.adapter, event.steering, event.position - event.cached
        for slot, token in enumerate(event.tokens, event.cached + 1):
            digest = hash((digest, token, conditions))
            if not (slot % _PREFIX_STEP or record.reused):
                earlier = self._prefixes.get(digest)
                if earlier and (_is_going(earlier.queue.run) or earlier.queue.run.top is run.top):
                    repeated, first = slot - excused, earlier
                else:
                    self._prefixes[digest] = record
        self._digests[record.id] = digest
        if first and repeated >= _PREFIX_TOKENS and not any(map(_is_aside, (run, first.queue.run))):
            misses = {token.miss for token in record.trace.inputs if token}
            if "evicted" in misses or run.user != first.queue.run.user:
                return
            text = f"Pass {record.id} computes {repeated:,} tokens that pass {first.id} of #{first.queue.run.number} has computed."
            why = "The prefix cache has no raw pages, scored text, or tokens after hiding, steering or an adapter."
            if "kernel" in misses:
                why = "The prefix cache missed, since only one added them in a fill or message of 64 tokens or more."
            advice = f"{why} Compute them once, and fork() the context or export() it."
            finding = Finding("A prefix computed twice", run, text, advice, record, record.submitted)
            self._note(run, finding, adds=1)

    def _check_page_wait(self, now: float, run: ActiveRun) -> None:
        activity = run.activity
        if PAGES not in activity.waits or run.status == "paused":
            return
        if (seconds := now - max(activity.waits[PAGES], activity.resumed)) >= _SHORT_SECONDS:
            text = f"It has waited {seconds:,.0f} s for pages."
            if not activity.is_starved(now):
                text = f"Its tasks have taken turns for pages for {seconds:,.0f} s."
            self._note(run, Finding("A short pool: a long wait", run, text, _MORE_ROOM, Shortage(now), now))

    def _check_forks(self, queue: QueueState, siblings: list[QueueState]) -> None:
        siblings.append(queue)
        recent = siblings[-_SERIAL_FORKS:]
        apart = all(
            one.last and other.first and one.last.batch and one.last.batch.end <= other.first.submitted
            for one, other in itertools.pairwise(recent)
        )
        run, first, parent = queue.run, queue.first, queue.branch and queue.branch.parent
        if len(recent) == _SERIAL_FORKS and apart and first and parent:
            text = f"Each fork of context {parent.number} began only when the one before had ended."
            advice = "Await them together, with asyncio.gather, and they share batches."
            self._note(run, Finding("Forks awaited one by one", run, text, advice, first, first.submitted))

    def _check_idle(self, now: float, pool: PoolState, live: list[ActiveRun]) -> None:
        lately, used = now - _IDLE_SECONDS, set[int]()
        for run in live:
            recent = itertools.takewhile(lambda each: each.submitted > lately, reversed(run.passes))
            pending = (work for queue in run.activity.queues.values() for work in queue.pending)
            passes = (*recent, *(work for work in pending if isinstance(work, PassRecord)))
            lists = {id(each.pages): each.pages for each in passes if each.queue.model == pool.info.name}
            used.update(*lists.values())
        idle: dict[ActiveRun, list[Page]] = defaultdict(list)
        for page in pool.pages.values():
            untouched = not page.history or page.history[-1].time < lately
            if (
                untouched
                and page.number not in used
                and not page.exported
                and not all(map(is_evictable, page.holders))
            ):
                keepers = (each for each in page.holders if not is_evictable(each))
                idle[run_of(next(keepers)) or live[0]].append(page)
        for run, pages in idle.items():
            family = (each for each in live if run in each.lineage())
            if len(pages) >= _IDLE_PAGES and not any(_was_held_up(each, lately) for each in family):
                text = f"No pass has read {counted(len(pages), 'page')} of its for {_IDLE_SECONDS:g} s, while the model was at work."
                advice = (
                    "The engine cannot take back raw pages, or those of a context that is hidden, steered or "
                    "adapted. Close the ones that are done with, so that others can have them."
                )
                self._note(run, Finding("Pages held but long unused", run, text, advice, pages[0], now))

    def _check_stuck(self, now: float, live: list[ActiveRun]) -> None:
        families: dict[ActiveRun, list[ActiveRun]] = defaultdict(list)
        for run in live:
            families[run.top].append(run)
        for group in [*families.values(), live]:
            parents = {run.parent for run in group}
            stuck = {run: topics for run in group if (topics := _awaited_topics(run, now))}
            idle = all(
                run in stuck or (run in parents and not run.activity.pending and not run.activity.waits)
                for run in group
            )
            if idle and len(set(stuck.values())) > 1:
                waits = [f"#{run.number} waits for {topics}" for run, topics in list(stuck.items())[:4]]
                text = "; ".join(waits) + "."
                advice = (
                    "None of them can go on until another broadcasts. Publish under Messages, or stop them."
                )
                for run in stuck:
                    self._note(run, Finding("Runs waiting on each other", run, text, advice, now, now))


def _ends_in_own_space(last: Token | None) -> bool:
    """Returns whether the program's text ends in a space. A message's last spaces count as the template's."""
    if not (last and last.piece.endswith(b" ")):
        return False
    while last.origin == "template" and last.piece.isspace() and last.previous:
        last = last.previous
    return last.origin in ("text", "message")


def _is_aside(run: ActiveRun) -> bool:
    """Returns whether the run repeats another on purpose, as an exploration or a what-if does."""
    return bool(run.tree.graft or run.origin)


def _is_going(run: ActiveRun) -> bool:
    return run.live and run.status != "paused"


def _was_held_up(run: ActiveRun, since: float) -> bool:
    """Returns whether the run has waited for the debugger or for its launcher since that time."""
    activity = run.activity
    asking = activity.open_calls or MODULE in activity.waits
    return bool(run.status == "paused" or asking or max(activity.resumed, activity.answered) > since)


def _awaited_topics(run: ActiveRun, now: float) -> str:
    """Names the topics that the run awaits, if it has long been waiting for them and for nothing else."""
    waits, lately = run.activity.waits, now - _STUCK_SECONDS
    stuck = all(what.startswith("the topic") and since < lately for what, since in waits.items())
    busy = run.activity.pending or _was_held_up(run, lately)
    return " and ".join(sorted(waits)) if stuck and not busy else ""
