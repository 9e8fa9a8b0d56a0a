"""Random numbers for sampling, in streams that do not depend on scheduling."""

import hashlib
import itertools


class Stream:
    def __init__(self, *key: object) -> None:
        self._key = hashlib.blake2b(repr(key).encode(), digest_size=16).digest()
        self._draws = itertools.count()

    def branch(self, name: object) -> "Stream":
        return Stream(self._key, name)

    def uniform(self) -> float:
        """In [0, 1)."""
        digest = hashlib.blake2b(next(self._draws).to_bytes(8), key=self._key, digest_size=8).digest()
        return (int.from_bytes(digest) >> 11) / 2**53


run_stream = Stream()  # the launch replaces it with one made from the run's seed
