"""Random numbers for sampling, in streams that do not depend on scheduling."""

import hashlib
import random


class Stream:
    def __init__(self, *key: object) -> None:
        self._key = hashlib.blake2b(repr(key).encode(), digest_size=16).digest()
        self._source: random.Random | None = None  # made on first use: most forks of a search never draw
        self._ahead: list[float] = []
        self._last: list[float] = []  # what the last `consume` took

    def branch(self, name: object) -> "Stream":
        return Stream(self._key, name)

    def peek(self, count: int) -> list[float]:
        """The next numbers, each in [0, 1). They stay next until `consume` takes them."""
        self._source = source = self._source or random.Random(int.from_bytes(self._key))
        while len(self._ahead) < count:
            self._ahead.append(source.random())
        return self._ahead[:count]

    def consume(self, count: int) -> None:
        self._last = self._ahead[:count]
        del self._ahead[:count]

    def put_back(self, count: int) -> None:
        """Undo the last `consume` for its last `count` numbers."""
        self._ahead[:0] = self._last[-count:] if count else []


run_stream = Stream()  # the launch replaces it with one made from the run's seed
