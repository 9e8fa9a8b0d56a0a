"""Makes a chat of the rows that version 1 of the settings holds for the Playground."""

import hashlib
import itertools

import msgspec

from workbench.state.chat.setup import Responder, Setup
from workbench.state.chat.tree import ROOT, Chat, Head, Turn
from workbench.state.workspace.settings import Play


def playground_chat(play: Play) -> Chat | None:
    """Returns None if the user never wrote a row. The ids follow from the rows, so a repeat adds nothing."""
    rows = [(role, text) for role, text in play.turns if text]
    if not rows or rows == Play().turns:
        return None
    key = hashlib.sha256(msgspec.json.encode(rows)).hexdigest()[:16]
    system = [text for _, text in itertools.takewhile(lambda row: row[0] == "system", rows)]
    chat = Chat(
        Head(key, "Playground", setup=Setup("\n\n".join(system), first=Responder(samplers=play.samplers)))
    )
    chat.stored, parent = Head(key), ROOT  # A chat that has only a system prompt is saved too.
    for number, (role, text) in enumerate(rows[len(system) :]):
        parent = chat.add(Turn(id=f"{key}-{number}", parent=parent, role=role, content=text)).id
    return chat
