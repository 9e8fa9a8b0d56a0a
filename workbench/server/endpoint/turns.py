"""Joins the blocks that a client sends, in Messages or Responses, into the turns that a chat template takes."""

import base64
from dataclasses import dataclass, field

from workbench.client.chat import Message, Role, ToolCall
from workbench.server.endpoint.bodies import wrong
from workbench.server.endpoint.tools import Conversation

_PACKED = "pie1."


def pack(reasoning: str) -> str:
    """Returns reasoning for an opaque field, which clients send back even if they drop the text. It is no secret."""
    return _PACKED + base64.b64encode(reasoning.encode()).decode()


def unpack(packed: str, field: str) -> str:
    """Another provider's value holds nothing that a model here could read."""
    if not packed.startswith(_PACKED):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED), validate=True).decode()
    except ValueError:
        raise wrong(field, "is damaged: send it back as it came") from None


@dataclass
class _Turn:
    role: Role
    content: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    call_ids: list[str] = field(default_factory=list)


class Turns:
    """Neighbouring blocks of one role become one message, since many templates want the roles to alternate."""

    def __init__(self) -> None:
        self._conversation = Conversation()
        self._turn: _Turn | None = None
        self._follows_text = False

    def say(self, role: Role, text: str, separator: str = "\n\n") -> None:
        """The separator stands between two texts in a row. Text that a call has interrupted just goes on."""
        turn = self._of(role)
        if text:
            turn.content += [separator * self._follows_text, text]
            self._follows_text = True

    def think(self, text: str) -> None:
        self._of("assistant").reasoning.append(text)
        self._follows_text = False

    def call(self, call_id: str, call: ToolCall) -> None:
        turn = self._of("assistant")
        turn.calls.append(call)
        turn.call_ids.append(call_id)
        self._follows_text = False

    def result(self, call_id: str, content: str, field: str) -> None:
        self._flush()
        self._conversation.add_result(call_id, content, field)

    def messages(self, field: str, go_on: bool = True) -> list[Message]:
        """With `go_on`, the model continues a last turn that is the assistant's. `field` has the blocks."""
        turn = self._turn
        if turn and turn.calls:
            raise wrong(field, f"ends with the call {turn.call_ids[0][:80]!r}, which has no result")
        self._flush(go_on and turn is not None and turn.role == "assistant")
        if not (messages := self._conversation.messages()):
            raise wrong(field, "must hold at least one message")
        return messages

    def _of(self, role: Role) -> _Turn:
        if not self._turn or self._turn.role != role:
            self._flush()
            self._turn, self._follows_text = _Turn(role), False
        return self._turn

    def _flush(self, is_open: bool = False) -> None:
        turn, self._turn = self._turn, None
        if turn:
            message = Message(
                turn.role, "".join(turn.content), "".join(turn.reasoning), turn.calls, open=is_open
            )
            self._conversation.add(message, turn.call_ids)
