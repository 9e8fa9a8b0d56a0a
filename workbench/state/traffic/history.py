"""Keeps the whole engine's figures, second by second."""

from collections import deque
from dataclasses import dataclass

KEPT_SECONDS = 3600


@dataclass(slots=True)
class Second:
    time: int
    picked: int = 0
    batches: int = 0
    passes: int = 0
    pages: int = 0  # This is the most that were in use during the second.
    pages_after: int = 0


class History:
    """Seconds in which nothing happened are left out."""

    def __init__(self) -> None:
        self.most_pages = 0
        self.seconds: deque[Second] = deque(maxlen=KEPT_SECONDS)

    def at(self, time: float) -> Second:
        if not self.seconds or self.seconds[-1].time < int(time):
            pages = self.seconds[-1].pages_after if self.seconds else 0
            self.seconds.append(Second(int(time), pages=pages, pages_after=pages))
        return self.seconds[-1]

    def note_pages(self, time: float, used: int) -> None:
        second, self.most_pages = self.at(time), max(self.most_pages, used)
        second.pages, second.pages_after = max(second.pages, used), used
