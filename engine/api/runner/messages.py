"""`workbench:runner/messages`: texts and blobs between a run and its client; topics; the store."""

import base64
from typing import Any

from engine.api.runner.contexts import RawCaller
from engine.api.runner.refusals import refusable
from engine.protocol.events import BlobReceived, MessageReceived
from engine.runtime.runs.mailbox import Mailbox
from engine.runtime.runs.run import Run
from engine.runtime.shared.topics import Subscription
from engine.sandbox.interface import Interface, Refusal
from engine.sandbox.replay import Replay, Trait

interface = Interface("workbench:runner/messages")


@interface.function(Replay.SKIP, Trait.SENDS)
def send(run: Run, text: str, caller: RawCaller) -> None:
    run.mail.send(text, run.caller(caller))


@interface.function(Replay.SKIP)
def send_blob(run: Run, data: str, caller: RawCaller) -> None:
    run.mail.send_blob(base64.b64decode(data), run.caller(caller))


def _ticket_for_arrival(run: Run, source: Mailbox[Any] | Subscription) -> int:
    def arrived() -> None:
        run.tickets.resolve(ticket, None)

    ticket = run.tickets.issue(lambda: source.forget(arrived))
    source.listen(arrived)
    return ticket


interface.add(Replay.REPEAT, await_broadcast=_ticket_for_arrival)


@interface.function(Replay.REPEAT)
def await_mail(run: Run, blobs: bool) -> int:
    return _ticket_for_arrival(run, run.mail.mailbox(blobs))


@interface.function(Replay.REPEAT, Trait.RECEIVES)
def take(run: Run, blobs: bool, caller: RawCaller) -> str | None:
    mailbox = run.mail.mailbox(blobs)
    if (mail := mailbox.take()) is None:
        if mailbox.closed:
            raise Refusal(None)
        return None
    content, cause = mail
    event = BlobReceived(len(content)) if blobs else MessageReceived(content)
    run.events.emit(event, run.caller(caller), cause)
    return base64.b64encode(content).decode() if blobs else str(content)


@interface.function(Replay.SKIP, Trait.SENDS)
@refusable
def broadcast(run: Run, topic: str, text: str, caller: RawCaller) -> None:
    run.topics.broadcast(topic, text, run.allowance, run.caller(caller))


@interface.function(Replay.REPEAT)
@refusable
def subscribe(run: Run, topic: str) -> Subscription:
    return run.topics.subscribe(topic, next(run.handle_numbers))


@interface.function(Replay.REPEAT, Trait.RECEIVES)
def take_broadcast(_: Run, subscription: Subscription) -> str | None:
    return subscription.take()


@interface.function(Replay.SKIP, Trait.HARMLESS)
def store_get(run: Run, key: str) -> str | None:
    return run.engine.store.get(run.space, key)


@interface.function(Replay.SKIP)
@refusable
def store_set(run: Run, key: str, value: str | None) -> None:
    run.events.emit(run.engine.store.write(run.space, key, value))


@interface.function(Replay.SKIP, Trait.HARMLESS)
def store_keys(run: Run) -> list[str]:
    return list(run.engine.store.open_to(run.space))
