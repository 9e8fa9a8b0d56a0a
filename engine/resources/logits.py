"""Recent logits, so that forks, rewinds and repeated questions need no new pass."""

from collections import OrderedDict

from engine.protocol.values import WriteId
from engine.scheduler.work import LogitRow

_BUDGET_BYTES = 16 << 20
_FEWEST_ROWS = 64


class LogitCache:
    """Caches rows of logits. A miss is harmless, because the context then runs its last token again."""

    def __init__(self, vocabulary_size: int) -> None:
        self._capacity = max(_FEWEST_ROWS, _BUDGET_BYTES // (4 * vocabulary_size))
        self._rows: OrderedDict[WriteId, LogitRow] = OrderedDict()

    def get(self, write: WriteId) -> LogitRow | None:
        if row := self._rows.get(write):
            self._rows.move_to_end(write)
        return row

    def put(self, write: WriteId, row: LogitRow) -> None:
        self._rows[write] = row
        if len(self._rows) > self._capacity:
            self._rows.popitem(last=False)
