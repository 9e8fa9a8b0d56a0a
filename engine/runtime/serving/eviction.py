"""Takes pages from the plain contexts that can best wait. They compute them again when their turn comes.

A context is *active* if it has work in the scheduler, or had some in the last two batches. Otherwise it is idle.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, Protocol

from engine.resources.pages import PagePool
from engine.scheduler.work import Ints

# A generation is let in only if there is room for it, and for those ahead of it, to grow by up to so many pages.
# Otherwise all would start at once, and most would be evicted half way.
MOST_GROWTH = 16


class Claim(NamedTuple):
    """A wish for free pages, by a context or a queue."""

    owner: int
    level: int
    queue: int
    pages: int
    keeps: Collection[int] = ()  # These pages are held now, and the claimant needs them too.
    copies: int = 0  # It holds this page with others, and so one of its new pages is for a copy of it.
    growth: int = 0  # It expects to need so many more pages later.


class Evictable(Protocol):
    @property
    def pages(self) -> Ints: ...
    def standing(self) -> Claim:
        """Describes the context as it is, asking for no pages."""

    def evict(self) -> None: ...


class Evictor:
    def __init__(self, pool: PagePool, active_queues: Callable[[], set[int]]) -> None:
        # These are the plain contexts that hold pages, by id. The least recently used comes first.
        self.contexts: OrderedDict[int, Evictable] = OrderedDict()
        self._pool = pool
        self._active_queues = active_queues

    def secure(self, claim: Claim, promised: int = 0, all_idle: bool = False) -> bool:
        """Frees the pages for a claim, or else changes nothing. Others have been `promised` so many pages."""
        pool, needed = self._pool, claim.pages + promised
        if needed + bool(claim.growth) * MOST_GROWTH * (len(self.contexts) + 1) <= pool.free:
            return True
        active = set() if all_idle else self._active_queues()
        if needed <= pool.free and (claim.queue in active or not claim.growth):
            return True
        others = {number: each for number, each in self.contexts.items() if number != claim.queue}
        working = [each.standing() for number, each in others.items() if number in active]
        oldest: dict[int, int] = {}
        for each in (*working, claim):
            oldest[each.owner] = min(each.queue, oldest.get(each.owner, each.queue))

        def rank(each: Claim) -> tuple[int, bool, int]:
            """Each run's oldest active context ranks ahead of all further ones, so that every run gets on."""
            return -each.level, each.queue != oldest[each.owner], each.queue

        ahead = [each for each in working if rank(each) < rank(claim)]
        behind = sorted((each for each in working if rank(each) > rank(claim)), key=rank, reverse=True)
        victims = [each for number, each in others.items() if number not in active]
        victims += [others[each.queue] for each in behind]
        starting = claim.growth and ahead and claim.queue not in active
        reserve = claim.growth + sum(each.growth for each in ahead) if starting else 0
        if needed + reserve > pool.free and needed + reserve > pool.free + self._gain(victims, claim):
            return False
        for victim in victims:
            if needed <= pool.free + bool(claim.copies and pool.holders(claim.copies) == 1):
                break
            victim.evict()
        return True

    def could_secure(self, claim: Claim) -> bool:
        """Returns whether the claim would fit if all other plain contexts gave up their pages."""
        others = (each for number, each in self.contexts.items() if number != claim.queue)
        return claim.pages <= self._pool.free or claim.pages <= self._pool.free + self._gain(others, claim)

    def evict_holders(self, pages: Collection[int]) -> None:
        for each in list(self.contexts.values()):
            if not set(pages).isdisjoint(each.pages.tolist()):
                each.evict()

    def _gain(self, victims: Iterable[Evictable], claim: Claim) -> int:
        """Counts the pages that only the victims hold, and that the claimant does not need."""
        held = Counter([claim.copies] * bool(claim.copies))
        for victim in victims:
            held.update(victim.pages.tolist())
        keeps = set(claim.keeps)
        return sum(self._pool.is_only_held(page, count) for page, count in held.items() if page not in keeps)
