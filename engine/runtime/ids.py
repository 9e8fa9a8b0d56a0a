"""Hands out the ids that events use. One engine never uses an id twice."""

import itertools


class Ids:
    def __init__(self) -> None:
        self.runs = itertools.count(1)
        self.contexts = itertools.count(1)
        self.passes = itertools.count(1)
        self.models = itertools.count()
        self.holders = itertools.count()  # This ranks runs by when they first held a pool's items.
        self.batches = itertools.count(1)
        self.aliases = itertools.count(1)
