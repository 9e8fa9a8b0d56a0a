"""Lets remote windows in, and finds them again when they reconnect."""

import msgspec

from engine.protocol import events
from workbench.remote import frames
from workbench.server.door import Door
from workbench.server.gateway import Gateway
from workbench.server.limits import MALFORMED, Refused
from workbench.server.peer import Peer
from workbench.server.users import Identity
from workbench.server.viewer import Viewer, post

_ABSENT = 64  # viewers of one user that are kept without a connection


class Viewers:
    def __init__(self, gateway: Gateway, door: Door) -> None:
        self._gateway = gateway
        self._door = door
        self._protocol = frames.protocol()
        self._viewers: dict[str, Viewer] = {}

    @property
    def positions(self) -> list[int]:
        return [viewer.position for viewer in self._viewers.values() if viewer.peer]

    def take(self, _: list[events.Event]) -> None:
        for viewer in self._viewers.values():
            viewer.news.set()

    def lose_engine(self, report: str) -> None:
        for viewer in list(self._viewers.values()):
            self._forget(viewer)
            if viewer.peer:
                self._gateway.spawn(dismiss(viewer.peer, report))

    async def serve(self, peer: Peer, first: bytes) -> None:
        viewer = None
        try:
            hello = self._checked(first)
            peer.identity = who = await self._log_in(peer, hello)
            viewer = self._find(hello, who, peer.number)
            await viewer.serve(peer, hello.resume)
        except Refused as refusal:
            await dismiss(peer, str(refusal))
        finally:
            if viewer and not viewer.peer and peer.said_goodbye:
                self._forget(viewer)

    def _checked(self, data: bytes) -> frames.Hello:
        try:
            hello = msgspec.msgpack.decode(data, type=frames.Hello)
        except MALFORMED:
            hello = frames.Hello("another", "")
        if hello.protocol != self._protocol:
            raise Refused(
                f"The server runs Pie Workbench {self._protocol}, and this is {hello.protocol[:40]}. "
                "Both need the same release."
            )
        return hello

    async def _log_in(self, peer: Peer, hello: frames.Hello) -> Identity:
        door = self._door
        if hello.token:
            try:
                return await door.by_token(hello.token)
            except Refused:
                if door.locked:
                    raise
        if not door.locked:
            return door.unchecked(hello.user)
        try:
            challenge = await door.challenge(hello.user)
        except Refused as refusal:
            raise Refused(
                f"The server wants a login, with a user and a key or with a token. {refusal}"
            ) from None
        post(peer, frames.Challenge(challenge))
        signature = await peer.receive()
        signed = signature if isinstance(signature, bytes) else b""
        return await door.by_signature(hello.user, signed, frames.SIGNED_PREFIX + challenge)

    def _find(self, hello: frames.Hello, who: Identity, number: int) -> Viewer:
        if hello.session:
            if not (viewer := self._viewers.get(hello.session)) or viewer.who != who:
                raise Refused(
                    "The server no longer knows this session: it has been restarted, or the connection was lost for too long."
                )
            return viewer
        absent = [viewer for viewer in self._viewers.values() if not viewer.peer]
        own = [viewer for viewer in absent if viewer.who.name == who.name]
        for old in (*own[:-_ABSENT], *absent[: -self._gateway.limits.connections]):
            self._forget(old)
        viewer = Viewer(self._gateway, who, number, hello.own_only)
        self._viewers[viewer.key] = viewer
        return viewer

    def _forget(self, viewer: Viewer) -> None:
        if self._viewers.pop(viewer.key, None):
            viewer.leave()


async def dismiss(peer: Peer, reason: str) -> None:
    post(peer, frames.Farewell(reason))
    await peer.close(1001)
