"""`inferlet:core/message`: texts and blobs to and from the client, and topics."""

from engine.runtime.runs.pollables import Blob, Claim
from engine.runtime.runs.run import Run
from engine.runtime.shared.topics import Subscription
from engine.sandbox.interface import Interface
from engine.sandbox.replay import Replay, Trait
from engine.sandbox.wasi import Pollable

texts = Interface("what both worlds have of messages")
texts.getters("receive-result", Replay.REPEAT, pollable=Pollable)
texts.getters("receive-result", Replay.FETCH, Trait.RECEIVES, get=Claim.get)
texts.getters("subscription", Replay.REPEAT, pollable=Pollable, unsubscribe=Subscription.cancel)
texts.getters("subscription", Replay.FETCH, Trait.RECEIVES, get=Subscription.take)
texts.add(Replay.SKIP, Trait.SENDS, send=lambda run, text: run.mail.send(text))


@texts.function(Replay.REPEAT)
def receive(run: Run) -> Claim:
    return Claim(run.events, run.mail.texts, "message")


@texts.function(Replay.SKIP, Trait.SENDS)
def broadcast(run: Run, topic: str, message: str) -> None:
    run.topics.broadcast(topic, message, run.allowance)


@texts.function(Replay.REPEAT)
def subscribe(run: Run, topic: str) -> Subscription:
    return run.topics.subscribe(topic, next(run.handle_numbers))


interface = Interface("inferlet:core/message", texts)


@interface.function(Replay.SKIP)
def send_blob(run: Run, blob: Blob) -> None:
    run.mail.send_blob(blob.data)


@interface.function(Replay.REPEAT)
def receive_blob(run: Run) -> Claim:
    return Claim(run.events, run.mail.blobs, "blob")
