"""Defines spaces, which keep apart the names that users give to keys, topics, exports and checkpoints.

A program sees only a name's text. Its space is that of the program's user, unless the name is a shared one.
"""

from typing import NamedTuple

OWNER = ""  # This is the space of the machine's owner. It also holds all shared names.
SHARED = "shared/"


class Name(NamedTuple):
    text: str
    space: str = OWNER

    @classmethod
    def used_in(cls, space: str, text: str) -> "Name":
        """Returns the name that `text` stands for when a run of that space uses it."""
        return cls(text, OWNER if text.startswith(SHARED) else space)

    def is_open_to(self, space: str) -> bool:
        return self == Name.used_in(space, self.text)

    @property
    def user(self) -> str:
        """The user whose space it is in. That is empty for the owner's names and for shared ones."""
        return self.space.rpartition("-")[0]


def space_of(user: str, number: str) -> str:
    """Returns a user's space, which also names a folder. `number` tells apart users of the same name."""
    return f"{user[:48]}-{number}"
