"""Each limit of docs/limits.md: at it, one past it, and far past it, with the engine's memory capped."""

import textwrap

import psutil
import pytest

from engine.protocol import commands
from engine.protocol.errors import EngineError
from engine.protocol.values import InputFile, Program, Supplies
from tests import tiny_models
from tests.support import Engine, in_main

pytestmark = pytest.mark.timeout(120)
MIB, TEXT = 1 << 20, 4_194_304
CONTEXT = "ctx = inferlet.Context()\n"


def limit(name, most, far, words, body, past=None, slow=False):
    """`body` uses the amount `n`. `past` is for a limit that is not exact to one."""
    marks = [pytest.mark.slow, pytest.mark.timeout(900)] * slow
    return pytest.param(most, [past or most + 1, far], words, body, id=name, marks=marks)


LIMITS = [
    limit("memory", 470 * MIB, 2000 * MIB, "512 MiB", "bytearray(n)", past=512 * MIB),
    limit("value", 31 * MIB, 60 * MIB, "32 MiB", "return 'x' * n", past=32 * MIB),
    limit(
        "text",
        TEXT,
        25 * TEXT,
        "4,194,304",
        "inferlet.model().tokenize(' the' * (n // 4) + 'e' * (n % 4))",
        slow=True,
    ),
    limit("broadcast", TEXT, 25 * TEXT, "4,194,304", "inferlet.broadcast('t', 'x' * n)"),
    limit(
        "stored value", TEXT, 25 * TEXT, "4,194,304", "inferlet.store['k'] = 'x' * n\ninferlet.store.clear()"
    ),
    limit("topic", 1024, 10**8, "1,024", "inferlet.subscribe('x' * n)"),
    limit("key", 1024, 10**8, "1,024", "inferlet.store['x' * n] = ''\ninferlet.store.clear()"),
    limit("export's name", 1024, 10**8, "1,024", CONTEXT + "ctx.export('x' * n)\ninferlet.release('x' * n)"),
    limit("curve", 1024, 10**8, "1,024", "inferlet.plot('x' * n, 1)"),
    limit("span", 1024, 10**8, "1,024", "with inferlet.span('x' * n): pass"),
    limit("blob", 90 * MIB, 150 * MIB, "90 MiB", "inferlet.send_blob(bytes(n))", slow=True),
    limit("row", TEXT - 20, 25 * TEXT, "4,194,304", "inferlet.log(a='x' * n)", past=TEXT),
    limit(
        "row's depth", 32, 10**4, "nested", "row = 0\nfor _ in range(n - 1): row = [row]\ninferlet.log(a=row)"
    ),
    limit(
        "expression",
        256,
        10**5,
        "256",
        CONTEXT
        + "ctx.append(5)\nx = await ctx.logits()\nfor _ in range(n - 1): x = x.log_softmax()\nawait x.top()",
    ),
    limit(
        "vector",
        10**6,
        10**29,
        "±1,000,000",
        CONTEXT + "ctx.steer(0, inferlet.Vector([n] * 128))\nctx.append(5)\nawait ctx.distribution()",
    ),
    limit("subscriptions", 4096, 10**9, "4,096", "kept = [inferlet.subscribe('t') for _ in range(n)]"),
    limit(
        "keys",
        262_144,
        10**9,
        "262,144",
        "try:\n    for i in range(n): inferlet.store[str(i)] = ''\nfinally:\n    inferlet.store.clear()",
        slow=True,
    ),
    limit(
        "launched runs",
        64,
        10**6,
        "64",
        "kept = [inferlet.launch('import asyncio\\nasync def main(): await asyncio.sleep(99)') for _ in range(n)]",
    ),
    limit("contexts", 4096, 10**9, "4,096", "kept = [inferlet.Context() for _ in range(n)]"),
    limit("tokens", MIB, 20 * MIB, "1,048,576", CONTEXT + "ctx.extend([5] * n)"),
    limit("messages", 4096, 10**9, "4,096", CONTEXT + "for _ in range(n): ctx.user('a')", slow=True),
    limit(
        "hidden ranges",
        4096,
        10**5,
        "4,096",
        CONTEXT + "ctx.extend([5] * 2 * n)\nfor at in range(n): ctx.hide(2 * at, 2 * at + 1)",
        slow=True,
    ),
    limit(
        "pointers",
        1024,
        10**9,
        "1,048,576",
        """
        from wit_world.imports import queues
        inferlet.export('e', inferlet.Embedding.allocate(1) * 1024)
        try:
            for _ in range(n): inferlet._host.call(queues.from_export, ('tiny', queues.Kind.EMBEDDINGS), 'e')
        finally:
            inferlet.release('e', 'embeddings')
        """,
        slow=True,
    ),
    limit(
        "exports",
        65_536,
        10**9,
        "65,536",
        """
        pages = inferlet.Page.allocate(1)
        try:
            for i in range(n): inferlet.export(str(i), pages)
        finally:
            for name in inferlet.exports(): inferlet.release(name)
        """,
        slow=True,
    ),
    limit(
        "inputs", 32_768, 10**7, "32768", "inferlet.Queue().forward([5] * n, inferlet.Page.allocate(2049))"
    ),
    limit("outputs", 32_768, 10**6, "32,768", "inferlet.Queue().forward([5], sample=[0] * n)"),
    limit("rank", 64, 2**31, "64", "inferlet.Adapter(rank=n)"),
    limit("population", 65_536, 2**31, "65536", "inferlet.Adapter(population=n)"),
    limit(
        "checkpoint's name",
        64,
        10**7,
        "64",
        "await inferlet.Adapter(rank=1).save('Ä' * (n // 2) + 'a' * (n % 2))",
    ),
    limit(
        "drafts",
        255,
        10**6,
        None,  # what is too much is left out
        CONTEXT + "ctx.append(5)\nawait ctx.generate(300, drafter=lambda _: [[5] * n], allowed=[5])",
    ),
]


@pytest.fixture(scope="module")
def capped(tiny, tmp_path_factory):
    with Engine(tiny, kv_tokens=40_000, threads=1) as engine:
        if hasattr(psutil, "RLIMIT_DATA"):  # each guest's stack takes 34 MiB of it, nearly all untouched
            psutil.Process(engine.client.pid).rlimit(psutil.RLIMIT_DATA, (6 << 30, 6 << 30))
        yield engine


@pytest.mark.parametrize(("most", "excesses", "words", "body"), LIMITS)
def test_a_guest_can_reach_a_limit_and_is_told_when_it_passes_it(capped, most, excesses, words, body):
    for amount in (most, *excesses):
        failure = capped.run(in_main(f"n = {amount}\n{textwrap.dedent(body)}")).failure
        capped.take_events()
        if amount == most or not words:
            assert failure is None, failure.message
        else:
            assert words in (failure.message if failure else f"{amount} passed"), failure
            assert len(failure.message) < 500


def waiting(engine):
    return engine.launch(in_main("await asyncio.sleep(600)"))


def with_file(engine, size):
    supplies = Supplies(files=[InputFile("a", "a", bytes(size))])
    return commands.Launch(Program("a.py", b"def main(): pass"), supplies=supplies)


@pytest.mark.parametrize(
    ("most", "far", "words", "command"),
    [
        (
            4 * MIB,
            100 * MIB,
            "4 MiB",
            lambda _, n: commands.Launch(Program("a.py", b"def main(): pass #".ljust(n))),
        ),
        (TEXT, 25 * TEXT, "4,194,304", lambda engine, n: commands.SendMessage(waiting(engine), "x" * n)),
        pytest.param(64 * MIB, 500 * MIB, "64", with_file, marks=pytest.mark.slow),
        pytest.param(
            256 * MIB,
            600 * MIB,
            "256 MiB",
            lambda engine, n: commands.SendBlob(waiting(engine), bytes(n)),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["source", "message", "files", "blob"],
)
def test_a_client_can_reach_a_limit_and_is_told_when_it_passes_it(capped, most, far, words, command):
    capped.ask(command(capped, most))
    for amount in (most + 1, far):
        with pytest.raises(EngineError, match=words):
            capped.ask(command(capped, amount))


def test_a_mailbox_takes_256_messages_and_then_makes_the_client_wait(capped):
    body = "await inferlet.receive_blob()\nreturn [await inferlet.receive() for _ in range(300)]"
    run = capped.launch(in_main(body))
    sent = [capped.client.request(commands.SendMessage(run, str(n))) for n in range(300)]
    capped.ask(commands.ReadStore(""))
    assert [each.done() for each in sent] == [True] * 256 + [False] * 44
    capped.ask(commands.SendBlob(run, b"go"))
    assert capped.finish(run).value == list(map(str, range(300)))


@pytest.mark.parametrize("splitter", ["tekken", "smollm"])
def test_a_word_of_any_length_is_tokenized(tiny, tmp_path, splitter):
    tiny_models.rewrite(tiny, tmp_path / "a.gguf", settings={"tokenizer.ggml.pre": splitter})
    with Engine(tmp_path / "a.gguf", kv_tokens=64, threads=1) as engine:
        spelled = engine.do(r"""
            model, words = inferlet.model(), [each * 60_000 for each in ("a", " ", "!", "1", "\n/")]
            return [model.detokenize(model.tokenize(word)) == word for word in words]
        """)
    assert spelled.value == [True] * 5
