"""`inferlet:core/message`: texts and blobs to and from the client, and topics."""

from engine.runtime.results import Blob, Claim
from engine.runtime.run import Run
from engine.runtime.topics import Subscription
from engine.sandbox.interface import Interface
from engine.sandbox.wasi import Pollable

texts = Interface("what both worlds have of messages")
texts.getters("receive-result", pollable=Pollable, get=Claim.get)
texts.getters("subscription", pollable=Pollable, get=Subscription.take, unsubscribe=Subscription.cancel)
texts.function(Run.send)


@texts.function
def receive(run: Run) -> Claim:
    return Claim(run, run.mailbox)


@texts.function
def broadcast(run: Run, topic: str, message: str) -> None:
    run.commons.topics.broadcast(run, topic, message)


@texts.function
def subscribe(run: Run, topic: str) -> Subscription:
    return run.commons.topics.subscribe(run, topic)


interface = Interface("inferlet:core/message", texts)


@interface.function
async def send_blob(run: Run, blob: Blob) -> None:
    await run.send_blob(blob.data)


@interface.function
def receive_blob(run: Run) -> Claim:
    return Claim(run, run.blobs)
