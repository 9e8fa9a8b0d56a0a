"""No sequence of host calls ends the engine, leaks, harms another run or upsets the window's state."""

import json
from pathlib import Path

import pytest
from hypothesis import settings

from engine.protocol import commands, events
from tests.engine.api.pie.support import CURRENT, FORMER, Guest
from tests.support import Engine, in_main, wait_until
from workbench.state.analysis import exports
from workbench.state.session.session import Session
from workbench.state.traffic.chrome import chrome_trace

MEDDLER = Path(__file__).with_name("meddler.py").read_text("utf-8")
SDK = """
import asyncio, inferlet
from wit_world.imports import contexts, experiments, messages, models, queues, runtime, values

async def child():
    return 1

async def chatting():
    ctx = inferlet.Context(note="a")
    ctx.user("One, two"), ctx.assistant("", tool_calls=[{"name": "f", "arguments": {"a": 1}}]), ctx.tool("three")
    forks = [ctx.fork() for _ in range(2)]
    text, _ = await asyncio.gather(forks[0].generate(3, top_k=5, logit_bias={5: 1.0}), forks[1].generate(3, regex="[a-z]+"))
    inferlet.log(text=text, numbers=[1, 2.5]), inferlet.progress(1, 2), inferlet.plot("p", 1.0)
    async for _ in ctx.stream(3, allowed=[20, 21, 22], repetition_penalty=1.1):
        pass
    await ctx.generate(4, 0, allowed=[20, 21], drafter=lambda _: [[20, 21], [21]])
    ctx.rewind(2), ctx.export("e")
    await inferlet.Context.from_export("e").score("four")
    inferlet.release("e")

async def calling():
    ctx = inferlet.Context(tools=[{"name": "f", "parameters": {"type": "object", "properties": {}}}])
    ctx.user("One"), ctx.assistant("the ", open=True)
    contexts.recap_turn(ctx._sequence.handle, False), contexts.thinking_end(ctx._sequence.handle), ctx.model.pieces([5, 6])
    contexts.is_complete(ctx._sequence.handle)
    await ctx.fork().generate(2, regex="a+", tool_choice="auto", parallel_tool_calls=False)
    async for _ in ctx.stream(2, heal=True, thinking_budget=1, top_logprobs=2).parts():
        pass
    await ctx.generate(3, tool_choice="f")

async def hiding():
    ctx = inferlet.Context()
    ctx.extend(range(20, 70))
    ctx.priority = "low"
    await ctx.distribution()
    ctx.hide(2, 40), ctx.reveal(2, 4), ctx.drop_hidden(), ctx.append(9)
    await ctx.distribution(3)
    ctx.compact()
    vector = await ctx.hidden(0)
    ctx.steer(1, vector + inferlet.Vector(vector.tolist()), 0.5), vector.norm()
    await ctx.attention(0, 1)
    mixed = (await ctx.logits()).log_softmax().ban([4]) - 0.5 * vector.logits().keep([5, 6, 7])
    await asyncio.gather(mixed.top(2), mixed.sample(), mixed.kl(mixed), mixed.above(0.1), mixed.logprob([5]))
    table = await (mixed + {5: 1.0} + inferlet.Array.zeros(ctx.model.vocab_size)).array()
    await inferlet.Logits(table).top(1)

async def computing():
    a = inferlet.Array([[1.0, 2, 3], [4, 5, 6]])
    b = inferlet.Array.stack([a.T @ a, (a.T @ a).softmax()])[::-1, [0, 2], None].reshape(2, -1)
    inferlet.log(x=[b.topk(2).values, b[b > 1].std()], y=(b // 2).tolist())
    header = b'{"t":{"dtype":"BF16","shape":[2],"data_offsets":[0,4]}}'
    file = inferlet.File("f", len(header).to_bytes(8, "little") + header + bytes(4))
    inferlet.Array.load(file, *file.tensors())

async def patching():
    ctx = inferlet.Context()
    ctx.extend(range(20, 50)), ctx.append(ctx.model.embeddings(7))
    z, fork = await ctx.read("z", None, slice(3, None)), ctx.fork()
    fork.patch("z", 1, z[1, :2, 0], [5, -1], 0), fork.patch("mlp_out", [0, 2], 0.5)
    await fork.score([5, 6])
    fork.rewind(4), fork.patch("mlp_out", 0, None, 9), fork.hide(2, 20), fork.compact()
    await fork.read("pattern", 0, [3, 22], 1)

async def queueing():
    queue, pages, (state,) = inferlet.Queue(), inferlet.Page.allocate(3), inferlet.Embedding.allocate(1)
    adapter = inferlet.Adapter(rank=1, population=2)
    queue.forward(list(range(20, 38)), pages, hidden={-1: state}, adapter=adapter, seed=1)
    queue.copy(pages[0], pages[2], 4, 1, 2)
    mask = [[True] * 19, [False] + [True] * 19]
    await queue.forward([state, 5], pages, 18, mask=mask, sample=[0], distributions=[1], allowed=[5, 6])
    adapter.update([1, 2], [0.0, 1.0])
    ctx = inferlet.Context()
    ctx.use_adapter(inferlet.Adapter.load(await adapter.save()), 2), ctx.fill("One")
    await ctx.generate(1)
    inferlet.export("p", pages), inferlet.Page.from_export("p"), inferlet.exports(), inferlet.release("p")
    await queue.synchronize()

async def talking():
    with inferlet.subscribe("t") as topic, inferlet.span("s"):
        inferlet.broadcast("t", "news"), inferlet.send(await anext(topic)), inferlet.send_blob(b"ab")
    inferlet.store["k"] = await inferlet.receive()
    del inferlet.store["k"]
    await inferlet.launch(child)

async def main(seed: int, length: int):
    calls = meddle([contexts, experiments, messages, models, queues, runtime, values], seed, length)
    tasks = chatting(), calling(), hiding(), computing(), patching(), queueing(), talking()
    await asyncio.gather(*tasks, return_exceptions=seed > 0)
    return len(calls)
"""
PIE = """
calls = meddle(MODULES, number, length)
queue = model.create_queue()
pages, vectors, (lora,) = (common.allocate_resources(queue, kind, 3 - kind) for kind in range(3))
evolve.initialize_adapter(queue, lora, 1, 1.0, 2, 1.0, 0.1)
step = build(queue, list(range(20, 38)), pages, with_adapter=lora, seed=1)
forward.output_embeddings(step, vectors, [0, 17]), step.execute(), queue.set_priority(common.Priority.HIGH)
common.export_resources(queue, PAGE, pages, "e"), common.import_resources(queue, PAGE, "e")
step = build(q, [5, 6], pages, 18, mask=[[19], [3, 2, 15]])
forward.sampling_mask(step, [0, 4, 100]), forward.output_distributions(step, [0], 1.0, 4)
forward.output_tokens_top_k_top_p(step, [1], 0.5, 9, 0.9), forward.output_tokens_min_p(step, [0, 1], 1.0, 0.1)
result = step.execute()
evolve.update_adapter(queue, lora, [1.0, 0.0], [1, 2], 1.0)
forward.input_embeddings(step, vectors, [20, 21]), forward.kv_cache(step, pages[:2], 6), forward.output_tokens(step, [1], 1.0)
wait(step.execute()).get_tokens(), wait(result).get_distributions()
blob = wait(adapter.download_adapter(queue, lora, "fuzzed")).get()
adapter.upload_adapter(queue, lora, "", common.Blob(blob.read(0, blob.size())))
topic, tokenizer = message.subscribe("t"), tokenize.get_tokenizer(model)
message.broadcast("t", tokenizer.detokenize(tokenizer.tokenize("One"))), wait(topic).get(), topic.unsubscribe()
kvs.store_set("k", wait(message.receive()).get()), kvs.store_delete("k")
common.release_exported_resources(queue, PAGE, "e"), common.deallocate_resources(queue, PAGE, pages)
wait(queue.synchronize()).get()
return len(calls)
"""
FORMER_PIE = """
calls = meddle(MODULES, number, length)
allocate.allocate_kv_pages(q, [1, 2, 3])
forward_text.forward_text_no_output(q, 2, [1, 2], list(range(20, 38)), list(range(18)), [])
allocate.export_kv_pages(q, [1, 2], "e", False), allocate.import_kv_pages(q, [7, 8], "e")
allocate.copy_kv_page(q, 7, 3, 1, 2, 4), forward.mask_kv_page(q, 1, [True, False] * 8)
result = forward_text.forward_text(q, 4, [1, 2], [5, 6], [18, 19], [[19], [3, 2, 15]], [0, 1])
by_position(q, [7, 8], 23, [7, 8, 9], [20, 20, 21], 2), wait(result).get()
allocate.unexport_kv_pages(q, "e"), allocate.deallocate_kv_pages(q, [1, 2, 3])
wait(core.receive()).get(), wait(q.synchronize()).get()
return len(calls)
"""
WITNESS = in_main(
    "ctx = inferlet.Context()\nctx.extend(range(20, 60))\nreturn (await ctx.distribution()).probs"
)
BROOM = in_main("""
    for kind in ("pages", "embeddings", "adapters"):
        for name in inferlet.exports(kind):
            inferlet.release(name, kind)
""")


def launcher(engine, world):
    if world == "sdk":
        return lambda seed, length: engine.launch(MEDDLER + SDK, f"--seed={seed}", f"--length={length}")
    guest, script = (Guest(engine, CURRENT), PIE) if world == "0.2" else (Guest(engine, FORMER), FORMER_PIE)
    script = f"exec({MEDDLER!r}, globals())" + script
    return lambda seed, length: guest.launch(script, number=seed, length=length)


def fed(engine, run):
    engine.client.request(commands.SendMessage(run, "hello"))
    engine.client.request(commands.CloseInput(run, False))
    return run


def ended(engine, run):
    """Some wait for what will never come, and are stopped."""
    if not engine.has_ended(fed(engine, run), within=1):
        engine.ask(commands.Stop(run))
    return engine.finish(run)


@pytest.mark.parametrize("world", ["sdk", "0.2", "0.1.1"])
@pytest.mark.timeout(3600)
def test_spoiled_and_repeated_calls_harm_only_their_own_run(tiny, home, world):
    with Engine(tiny, kv_tokens=1024, threads=1) as engine:
        before, launch, session = engine.run(WITNESS).value, launcher(engine, world), Session()
        sound = engine.finish(fed(engine, launch(0, 1)))
        length = json.loads(sound.text or sound.of(events.MessageSent)[-1].text)
        assert length > 15
        failures = set()
        for seed in range(1, settings().max_examples // 10):
            print("seed", seed)
            failure = ended(engine, launch(seed, length)).failure
            failures.add(failure and failure.message)
            assert not (failure and failure.kind in ("trap", "model") and failure.traceback), (
                failure.traceback
            )
            assert engine.run(BROOM).failure is None
            wait_until(
                lambda: not any(used for used, _ in engine.ask(commands.ReadStatus()).pools["tiny"].values())
            )
            session.apply(engine.take_events())
            for run in session.runs[-3:]:
                exports.as_json(run)
        assert len(failures) > 2
        assert chrome_trace(session.traffic)
        assert engine.run(WITNESS).value == before
