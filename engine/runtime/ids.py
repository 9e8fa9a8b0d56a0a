"""Numbers for the things that events name. None is ever used twice by one engine."""

import itertools


class Ids:
    def __init__(self) -> None:
        self.runs = itertools.count(1)
        self.contexts = itertools.count(1)
        self.passes = itertools.count(1)
        self.models = itertools.count()
        self.holders = itertools.count()  # ranks runs by when they first held a pool's items
        self.batches = itertools.count(1)
        self.aliases = itertools.count(1)
