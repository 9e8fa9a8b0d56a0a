"""Serves the requests that wait for room in a pool, and breaks deadlocks between them."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TypeVar

from engine.protocol.events import RunBlocked
from engine.protocol.values import Failure
from engine.resources.pages import PagePool
from engine.resources.pool import Exhausted, Pool, Shortfall
from engine.runtime.runs.run import RoomAnswer, Run
from engine.runtime.serving.eviction import Claim
from engine.runtime.serving.served_model import ServedModel
from engine.sandbox.interface import Later
from engine.scheduler.work import LEVELS

# A deadlock can arise in many ways, so the requests are reviewed at this interval while any of them waits.
_REVIEW_SECONDS = 0.05
_NOTICE_SECONDS = 2
_YOUNGEST = 1 << 62  # Bare pages have no context, whose id would tell their age.
_T = TypeVar("_T")


@dataclass(eq=False)
class RoomRequest:
    """`answer` is called with None when `count` items are free, or with the reason why they never will be."""

    run: Run
    pool: Pool
    count: int
    answer: RoomAnswer
    claim: Callable[[], Claim] | None = None  # A context gives this. Its needs change if it is evicted.
    keeps: Collection[int] = ()
    hopeless: bool = True  # Evicting all plain contexts would not make room.
    since: float | None = None  # This is when the wait began. It is None once the user has been told.


class Shortages:
    """Runs that have held a pool's items for longer are served first, and fail last."""

    def __init__(
        self, runs: Mapping[int, Run], models: Mapping[str, ServedModel], fail: Callable[[int, Failure], None]
    ) -> None:
        self._runs = runs
        self._models = models
        self._fail = fail
        self._requests: dict[RoomRequest, None] = {}
        self._counts: Counter[tuple[Run, Pool]] = Counter()
        self._loop = asyncio.get_running_loop()
        self._next: asyncio.TimerHandle | None = None

    def wait(self, request: RoomRequest) -> None:
        request.since = self._loop.time()
        request.pool.on_free = self._review_soon
        self._requests[request] = None
        self._count(request, 1)
        self._review_soon()

    def withdraw(self, request: RoomRequest) -> None:
        if request in self._requests:
            del self._requests[request]
            self._count(request, -1)

    def forget(self, run: Run) -> None:
        for request in [request for request in self._requests if request.run is run]:
            self.withdraw(request)

    def _count(self, request: RoomRequest, step: int) -> None:
        key = request.run, request.pool
        self._counts[key] += step
        if self._counts[key] == max(step, 0):
            request.run.events.emit(RunBlocked(request.pool.kind, step > 0))
        if not self._counts[key]:
            del self._counts[key]

    def _review_soon(self, seconds: float = 0) -> None:
        if self._next:
            self._next.cancel()
        self._next = self._loop.call_later(seconds, self._review) if self._requests else None

    def _review(self) -> None:
        promised, waiting = Counter[Pool](), len(self._requests)
        queued: set[tuple[Run, Pool]] = set()  # An earlier request of these only waits for its turn.
        for request in sorted(self._requests, key=lambda request: _seniority(request.run, request.pool)):
            pool = request.pool
            if request not in self._requests or (request.claim and (request.run, pool) in queued):
                request.hopeless = False
            elif self._secure(request, promised[pool]):
                promised[pool] += request.count
                self._answer(request, None)
            elif request.count + len(request.keeps) > pool.capacity:
                self._refuse(request)
            elif not request.hopeless:
                queued.add((request.run, pool))
            elif request.since is not None and self._loop.time() > request.since + _NOTICE_SECONDS:
                request.since = None
                self._tell(request)
        if len(self._requests) == waiting and (stuck := self._stuck()):  # An answer may end the deadlock.
            self._break([request for request in stuck if request.pool is stuck[0].pool])
        self._review_soon(_REVIEW_SECONDS)

    def _secure(self, request: RoomRequest, promised: int) -> bool:
        """Returns whether there is room for the request. For pages, it evicts plain contexts if that helps."""
        model = next((each for each in self._models.values() if each.pool is request.pool), None)
        if not model:
            request.hopeless = request.count > request.pool.free
            return request.count + promised <= request.pool.free
        bare = Claim(request.run.id, LEVELS["normal"], _YOUNGEST, request.count)
        claim = request.claim() if request.claim else bare
        request.count, request.keeps = claim.pages, claim.keeps
        if model.evictor.secure(claim, promised, all_idle=not (model.busy or promised)):
            model.note_active(claim.queue)
            return True
        request.hopeless = not model.evictor.could_secure(claim)
        return False

    def _answer(self, request: RoomRequest, error: Exhausted | None) -> None:
        self.withdraw(request)
        request.answer(error)
        request.run.waiter.notify()

    def _refuse(self, request: RoomRequest) -> None:
        pool, whole = request.pool, request.count + len(request.keeps)
        too_long = (
            request.claim
            and isinstance(pool, PagePool)
            and whole > pool.capacity
            and pool.explain_too_long(whole)
        )
        self._answer(request, Exhausted(too_long or pool.explain(request.count)))

    def _tell(self, request: RoomRequest) -> None:
        pool = request.pool
        text = f"Waiting for others to free {pool.kind}: it needs {request.count}, and {pool.free} of {pool.capacity} are free."
        request.run.events.warn_once(f"waiting for {pool.kind}", text)

    def _stuck(self) -> list[RoomRequest]:
        """Returns the requests that no run's progress can ever help."""
        # A request that would fit is only waiting for a run that was served earlier to take its share.
        if not (short := [request for request in self._requests if request.hopeless]):
            return []
        asking = {request.run for request in self._requests}
        working = set().union(*(model.owners for model in self._models.values()))
        # A hopeful run may still make progress, and so free items. A paused run is hopeful. So is one that a
        # timer or a client may wake, unless it is asking for room itself, since it would go on asking.
        hopeful = {
            run
            for run in self._runs.values()
            if not run.waiter.asleep
            or run.clock.stopped
            or run.id in working
            or (run not in asking and _can_be_woken(run))
        }
        pools, runs = {request.pool for request in self._requests}, self._runs.values()
        holders = {pool: [run for run in runs if run.resources.held_in(pool)] for pool in pools}
        while True:
            promising = {pool for pool in holders if pool.draining or not hopeful.isdisjoint(holders[pool])}
            more = {request.run for request in self._requests if request.pool in promising}
            more |= {run.parent for run in hopeful if run.parent and run.parent not in asking}
            if hopeful:  # A hopeful run may broadcast, which wakes subscribers.
                more |= {run for run in runs if run.topics.subscriptions and run not in asking}
            if more <= hopeful:
                return [request for request in short if request.pool not in promising]
            hopeful |= more

    def _break(self, stuck: list[RoomRequest]) -> None:
        pool = stuck[0].pool
        kept = _exported(pool)
        for request in reversed(stuck):
            # The request cannot get what its own run or an ancestor holds, since their end would end it too.
            needed = kept.union(
                request.keeps, *(run.resources.held_in(pool) for run in request.run.lineage())
            )
            if request.count > pool.capacity - len(needed):  # Ending all other runs would not free enough.
                self._refuse(request)
                return
        asking, runs = {request.run for request in stuck}, self._runs.values()
        ancestors = {ancestor for run in asking for ancestor in run.lineage()} - asking
        holders = [run for run in runs if run.resources.held_in(pool) - kept and run not in ancestors]
        youngest = max(holders, key=lambda run: _seniority(run, pool), default=stuck[-1].run)
        if own := [request for request in stuck if request.run is youngest]:
            self._refuse(own[-1])
            return
        reason = (
            f"no run could go on, and this one, with {len(youngest.resources.held_in(pool))} {pool.kind}, was the youngest "
            f"holder. For run {stuck[0].run.id}, {pool.explain(stuck[0].count)}"
        )
        self._fail(youngest.id, Failure("limit", reason))


def patiently(run: Run, attempt: Callable[[], _T]) -> _T | Later:
    """Calls `attempt`. If it raises Shortfall, the guest sleeps until there is room to try again."""
    try:
        return attempt()
    except Shortfall as error:
        shortfall = error
        if error.count + len(run.resources.held_in(error.pool)) > error.pool.capacity:
            raise

    def answer(error: Exhausted | None) -> None:
        try:
            outcome: object = error or attempt()
        except (ValueError, Exhausted) as failure:
            outcome = failure
        run.waiter.wake(outcome)

    run.manager.wait_for_room(run, shortfall, answer)
    return run.waiter.sleep()


def _can_be_woken(run: Run) -> bool:
    """A timer, the client or the disk can wake a run."""
    awaited = run.mail.texts.awaited or run.mail.blobs.awaited or run.launcher.awaited
    return run.waiter.timed or awaited or bool(run.unsaved)


def _seniority(run: Run, pool: Pool) -> float:
    return run.resources.holder_since.get(pool, math.inf)


def _exported(pool: Pool) -> set[int]:
    """Returns the items of persistent exports, which no run's end can free."""
    exports = pool.exports.entries.values()
    return {number for export in exports if not export.lasts_for for number in export.numbers}
