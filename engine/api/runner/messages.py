"""`workbench:runner/messages`: texts and blobs between a run and its client; topics; the store."""

import base64
from typing import Any

from engine.api.runner.contexts import RawCaller
from engine.api.runner.refusals import refusable
from engine.protocol.events import BlobReceived, MessageReceived
from engine.runtime.mailbox import Mailbox
from engine.runtime.run import Run
from engine.runtime.topics import Subscription
from engine.sandbox.interface import Interface, Refusal

interface = Interface("workbench:runner/messages")


def _mailbox(run: Run, blobs: bool) -> Mailbox[Any]:
    return run.blobs if blobs else run.mailbox


@interface.function
def send(run: Run, text: str, caller: RawCaller) -> None:
    run.send(text, run.caller(caller))


@interface.function
async def send_blob(run: Run, data: str, caller: RawCaller) -> None:
    await run.send_blob(base64.b64decode(data), run.caller(caller))


@interface.function
def await_mail(run: Run, blobs: bool) -> int:
    def arrived() -> None:
        run.tickets.resolve(ticket, None)

    mailbox = _mailbox(run, blobs)
    ticket = run.tickets.issue(lambda: mailbox.forget(arrived))
    mailbox.listen(arrived)
    return ticket


@interface.function
def take(run: Run, blobs: bool, caller: RawCaller) -> str | None:
    mailbox = _mailbox(run, blobs)
    if (mail := mailbox.take()) is None:
        if mailbox.closed:
            raise Refusal(None)
        return None
    content, cause = mail
    run.emit(BlobReceived(len(content)) if blobs else MessageReceived(content), run.caller(caller), cause)
    return base64.b64encode(content).decode() if blobs else str(content)


@interface.function
@refusable
def broadcast(run: Run, topic: str, text: str, caller: RawCaller) -> None:
    run.commons.topics.broadcast(run, topic, text, run.caller(caller))


@interface.function
@refusable
def subscribe(run: Run, topic: str) -> Subscription:
    return run.commons.topics.subscribe(run, topic)


@interface.function
def await_broadcast(run: Run, subscription: Subscription) -> int:
    def arrived() -> None:
        run.tickets.resolve(ticket, None)

    ticket = run.tickets.issue(lambda: subscription.forget(arrived))
    subscription.listen(arrived)
    return ticket


@interface.function
def take_broadcast(_: Run, subscription: Subscription) -> str | None:
    return subscription.take()


@interface.function
def store_get(run: Run, key: str) -> str | None:
    return run.commons.store.entries.get(key)


@interface.function
@refusable
def store_set(run: Run, key: str, value: str | None) -> None:
    run.emit(run.commons.store.write(key, value))


@interface.function
def store_keys(run: Run) -> list[str]:
    return list(run.commons.store.entries)
