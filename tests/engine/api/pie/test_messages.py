"""Texts, blobs, topics and the store."""

import pytest

from engine.protocol import events
from engine.protocol.commands import CloseInput, SendBlob, SendMessage


def drops(result):
    return [(event.topic, event.count, event.reason) for event in result.of(events.MessageDropped)]


def test_claims_are_served_in_order_and_a_dropped_one_swallows_nothing(pie):
    run = pie.launch("""
        with message.receive() as abandoned:
            early = abandoned.get()
        first, second = message.receive(), message.receive()
        message.send("ready")
        wait(second)
        return early, first.get(), second.get(), second.get(), wait(message.receive()).get()
    """)
    pie.engine.wait_for(events.MessageSent, run)
    for text in ("one", "два", ""):
        pie.engine.ask(SendMessage(run, text))
    assert pie.value_of(run) == [None, "one", "два", "два", ""]


def test_blobs_go_both_ways_in_order_with_texts(pie):
    run = pie.launch("""
        result = wait(message.receive_blob())
        blob, again = result.get(), result.get()
        facts = blob.size(), list(blob.read(254, 4)), list(blob.read(blob.size(), 0)), again
        message.send_blob(common.Blob(b""))
        message.send("between")
        message.send_blob(blob)
        message.send_blob(common.Blob(bytes(range(250)) * 10_000))
        return facts
    """)
    data = bytes(range(256)) * 40_000
    pie.engine.ask(SendBlob(run, data))
    result = pie.engine.finish(run)
    assert result.value == [len(data), [254, 255, 0, 1], [], None]
    sent = [getattr(event, "data", None) for event in result.of((events.BlobSent, events.MessageSent))]
    assert sent == [b"", None, data, bytes(range(250)) * 10_000]


@pytest.mark.parametrize(("call", "blobs"), [("receive", False), ("receive_blob", True)])
def test_waiting_for_input_that_has_ended_is_an_error_and_not_a_hang(pie, call, blobs):
    run = pie.launch(f"wait(message.{call}())")
    pie.engine.ask(CloseInput(run, blobs))
    assert "since the input has ended" in pie.engine.finish(run).failure.message


def test_input_that_is_never_read_is_reported(pie):
    run = pie.paused("", "wait(message.receive())\nwait(message.receive_blob()).get()")
    for command in (
        SendMessage(run, "go"),
        SendMessage(run, "claimed"),
        SendMessage(run, "left"),
        SendBlob(run, b""),
    ):
        pie.engine.ask(command)
    assert drops(pie.engine.finish(run)) == [(None, 1, "unread")] * 2


def test_a_subscription_is_ready_exactly_while_it_has_messages_or_is_cancelled(pie):
    result = pie.run("""
        message.broadcast("news", "too early")
        first, second, other = (message.subscribe(topic) for topic in ("news", "news", "News"))
        pollable = first.pollable()
        seen = [pollable.ready()]
        for text in "ab":
            message.broadcast("news", text)
        seen += [pollable.ready(), first.get(), first.get(), pollable.ready(), first.get(), other.get()]
        first.unsubscribe()
        message.broadcast("news", "c")
        seen += [pollable.ready(), first.get(), second.get()]
        second.unsubscribe()
        message.broadcast("news", "too late")
        return seen
    """)
    assert result.value == [False, True, "a", "b", False, None, None, True, None, "a"]
    assert drops(result) == [("news", 1, "no subscriber")] * 2 + [("news", 2, "unread")]


def test_a_full_subscription_drops_the_new_message_for_itself_alone_and_says_so(pie):
    result = pie.run("""
        slow, quick, read = message.subscribe("t"), message.subscribe("t"), []
        for number in range(66):
            message.broadcast("t", str(number))
            read.append(quick.get())
        return list(iter(slow.get, None)), read
    """)
    assert result.value == [[str(number) for number in range(count)] for count in (64, 66)]
    assert drops(result) == [("t", 1, "buffer full")] * 2
    assert [event.cause for event in result.of(events.MessageDropped)] == [
        event.seq for event in result.of(events.Broadcast)[64:]
    ]


def test_topics_and_the_store_are_shared_by_both_worlds(pie, old):
    listener = old.launch("""
        subscription = core.subscribe("bridge")
        core.send(wait(core.receive()).get())
        heard = wait(subscription).get()
        core.store_set("reply", core.store_get(heard) * 2)
        core.store_delete(heard)
        return core.store_exists(heard), core.store_list_keys()
    """)
    old.engine.ask(SendMessage(listener, "ready"))
    old.engine.wait_for(events.MessageSent, listener)
    pie('kvs.store_set("ключ", "a")\nkvs.store_set("ключ", "b")\nmessage.broadcast("bridge", "ключ")')
    assert old.value_of(listener) == [False, ["reply"]]
    assert pie("""
        seen = kvs.store_get("reply"), kvs.store_get("ключ"), kvs.store_exists("reply")
        for _ in range(2):
            kvs.store_delete("reply")
        return seen, kvs.store_list_keys()
    """) == [["bb", None, True], []]


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("common.Blob(b'abc').read(2, 2)", "blob.read: 2 bytes from offset 2 pass the end of a blob of 3"),
        ("common.Blob(b'abc').read(2**64 - 1, 2)", "pass the end"),
        ("common.Blob(bytes(4_000_000))", "the limit is about 3 million list items"),
        ("message.send('x' * (2**25 + 1))", "the limit is 33,554,432"),
        ("message.broadcast('t', 'x' * (2**22 + 1))", "the limit is 4,194,304"),
        ("message.subscribe('t' * 1025)", "the limit is 1,024"),
        ("kept = [message.subscribe('t') for _ in range(4097)]", "4,096 subscriptions"),
        (
            "kept = [message.subscribe(str(n)) for n in range(5)]\nfor n in range(320): message.broadcast(str(n % 5), 'x' * 2**22)",
            "limit of 1024 MiB",
        ),
        ("kvs.store_set('k', 'x' * (2**22 + 1))", "store-set: the value has 4,194,305 characters"),
        ("kept = [tokenize.get_tokenizer(model) for _ in range(100_000)]", "limit of 100,000 handles"),
        (
            "pages = allocate(ADAPTER, 1)\nevolve.initialize_adapter(q, 0, 8, 1, 512, 1, 0.1)\nwhile True: evolve.update_adapter(q, 0, [0] * 512, [1] * 512, 0)",
            "16,384 commands pending",
        ),
        ("bytearray(513 << 20)", "MemoryError"),
    ],
    ids=range(12),
)
def test_a_guest_past_a_limit_ends_alone(pie, script, reason):
    assert reason in pie.failure(script)
    assert pie("return kvs.store_list_keys()") == []


def test_the_store_has_a_limit_and_deleting_makes_room(small):
    assert "the store is full" in small.failure("for n in range(33): kvs.store_set(str(n), 'x' * 2**22)")
    assert (
        small("""
        keys = kvs.store_list_keys()
        for key in keys:
            kvs.store_delete(key)
        kvs.store_set("again", "x" * 2**22)
        return len(keys)
    """)
        == 31
    )
