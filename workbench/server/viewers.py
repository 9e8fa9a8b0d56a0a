"""Logs in remote windows and scripts, resumes their sessions, and keeps the windows' unread results."""

from collections import deque

import msgspec

from engine.protocol import events
from workbench.remote import frames
from workbench.server.auth import Auth, guest
from workbench.server.backlog import Backlog, Entries, Entry
from workbench.server.feeds import RESULTS, OwnFeed, WindowFeed
from workbench.server.gateway import Gateway
from workbench.server.limits import MALFORMED, Refused
from workbench.server.peer import Peer
from workbench.server.users import Identity
from workbench.server.viewer import Viewer, post

_ABSENT = 64  # This many sessions of one account are kept without a connection.


class Viewers:
    def __init__(self, gateway: Gateway, auth: Auth) -> None:
        self._gateway = gateway
        self._auth = auth
        self._protocol = frames.protocol()
        self._viewers: dict[str, Viewer] = {}
        self._backlogs = [gateway.backlog]  # Those of lost engines stay while they have unread results.
        # A launch can be under way when its client leaves. These connections were windows, or else scripts.
        self._gone: deque[tuple[int, bool]] = deque(maxlen=gateway.limits.connections)
        gateway.unread_of = self._unread_of

    def take(self, batch: list[events.Event], entries: list[Entry], /) -> None:
        current = [viewer for viewer in self._viewers.values() if not viewer.backlog.death]
        kept = self._gateway.backlog.unread
        windows = {viewer.number for viewer in current if isinstance(viewer.feed, WindowFeed)}
        for entry in entries:
            if (run := entry.run) and entry.kind in RESULTS:
                if entry.seq == run.start:
                    if run.connection in windows or (run.connection, True) in self._gone:
                        run.reader = kept[run] = Entries()
                    elif (run.connection, False) in self._gone:
                        self._gateway.stop(run.id)
                if unread := kept.get(run.top):
                    unread.add(entry)
                elif entry.kind is events.Logged:
                    run.top.released_row = entry.seq
        for viewer in current:
            if isinstance(viewer.feed, OwnFeed):
                for event, entry in zip(batch, entries, strict=True):
                    viewer.feed.take(event, entry)
            viewer.pump()

    def lose_engine(self, report: str) -> None:
        self._backlogs = [*(each for each in self._backlogs if each.unread), self._gateway.backlog]
        self._viewers = {key: viewer for key, viewer in self._viewers.items() if not viewer.left}
        for viewer in list(self._viewers.values()):
            viewer.pump()

    def remove(self, account: str) -> None:
        for viewer in [each for each in self._viewers.values() if each.who.account == account]:
            self._forget(viewer)
        for backlog in self._backlogs:
            for run in [run for run in backlog.unread if run.account == account]:
                del backlog.unread[run]

    def _unread_of(self, user: str | None) -> int:
        """Returns the bytes that are kept for a user to read, or for all users."""
        kept = [(run.user, entries) for each in self._backlogs for run, entries in each.unread.items()]
        feeds = [(each.who.name, each.feed) for each in self._viewers.values()]
        kept += [(name, feed.entries) for name, feed in feeds if isinstance(feed, OwnFeed)]
        return sum(entries.waiting for owner, entries in kept if user in (None, owner))

    def _release(self, changed: Viewer) -> None:
        """Drops what has been read. Once a run's own window has left, any window of its account counts."""
        backlog = changed.backlog
        if changed.left and backlog.death:
            self._viewers.pop(changed.key, None)
        if isinstance(changed.feed, OwnFeed):
            changed.feed.entries.drop_before(changed.confirmed)
            return
        present = (each for each in self._viewers.values() if each.backlog is backlog and not each.left)
        windows = {each.number: each for each in present if isinstance(each.feed, WindowFeed)}
        account = changed.who.account
        own = (each.confirmed for each in windows.values() if each.who.account == account)
        furthest = max(own, default=0)
        for run, unread in [pair for pair in backlog.unread.items() if pair[0].account == account]:
            owner = None if backlog.death else windows.get(run.connection or 0)
            position = owner.confirmed if owner else furthest
            rows = (each.seq for each in unread.items[: unread.index(position)] if each.kind is events.Logged)
            run.released_row = max(rows, default=run.released_row)
            unread.drop_before(position)
            if not (unread.items or (run.id in backlog.live and not backlog.death)):
                del backlog.unread[run]

    async def serve(self, peer: Peer, first: bytes) -> None:
        viewer = None
        try:
            hello = self._checked(first)
            peer.identity = who = await self._log_in(peer, hello)
            viewer = self._find(hello, who, peer.number)
            await viewer.serve(peer, hello.resume, self._auth.locked)
        except Refused as refusal:
            post(peer, frames.Farewell(str(refusal)))
            await peer.close(1001)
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
        auth = self._auth
        if hello.token and (identity := await auth.by_token(hello.token)):
            return identity
        if not auth.locked:
            return guest(hello.user, hello.claim)
        try:
            challenge = await auth.challenge(hello.user)
        except Refused as refusal:
            raise Refused(
                f"The server wants a login, with a user and a key or with a token. {refusal}"
            ) from None
        post(peer, frames.Challenge(challenge))
        signature = await peer.receive()
        signed = signature if isinstance(signature, bytes) else b""
        return await auth.by_signature(hello.user, signed, frames.SIGNED_PREFIX + challenge)

    def _find(self, hello: frames.Hello, who: Identity, number: int) -> Viewer:
        if hello.session:
            if not (viewer := self._viewers.get(hello.session)) or viewer.who != who:
                raise Refused(
                    "The server no longer knows this session: it has been restarted, or the connection was lost for too long."
                )
            return viewer
        absent = [viewer for viewer in self._viewers.values() if not viewer.peer]
        own = [viewer for viewer in absent if viewer.who.account == who.account]
        for old in (*own[:-_ABSENT], *absent[: -self._gateway.limits.connections]):
            self._forget(old)
        for old in absent:  # What lost scripts never read must not keep others from launching.
            if old.left and self._unread_of(None) > self._gateway.limits.outgoing // 4:
                self._forget(old)
        backlog = self._gateway.backlog if hello.own_only else self._backlog_for(who)
        feed = OwnFeed(backlog, number) if hello.own_only else WindowFeed(backlog, who, number)
        viewer = Viewer(self._gateway, backlog, who, number, feed, self._release)
        self._viewers[viewer.key] = viewer
        return viewer

    def _backlog_for(self, who: Identity) -> Backlog:
        """A new window first gets its user's unread results from a lost engine, and then hears of that loss."""
        for backlog in self._backlogs:
            if any(run.account == who.account and entries.items for run, entries in backlog.unread.items()):
                return backlog
        return self._gateway.backlog

    def _forget(self, viewer: Viewer) -> None:
        if self._viewers.pop(viewer.key, None):
            self._gone.append((viewer.number, isinstance(viewer.feed, WindowFeed)))
            viewer.leave()
