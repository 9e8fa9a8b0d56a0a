"""The layer under Context, and adapters."""

import base64

import numpy as np
import pytest
import safetensors.numpy
import torch

from engine.protocol import events
from tests.engine.api.pie.support import assert_tops, softmax

TOPS = "tops = lambda output: [(each.ids, each.probs) for each in output.distributions]\nqueue = inferlet.Queue()\n"


def test_passes_masks_positions_copies_and_exports(engine, do, reference, x):
    do(
        TOPS
        + "pages = inferlet.Page.allocate(2)\nqueue.forward(x[:24], pages)\ninferlet.export('raw', pages)\nreturn 0",
        x=x,
    )
    ours, entropy, tokens = do(
        TOPS
        + """
first, second = inferlet.Page.from_export("raw")
inferlet.release("raw")
(own,) = inferlet.Page.allocate(1)
queue.copy(second, own, 4, source_offset=4)
mask = [[slot != 2 for slot in range(21)], [slot != 20 for slot in range(22)]]
output = await queue.forward(x[24:26], [first, own], 20, positions=[24, 90], mask=mask, distributions=[0, -1], top=5)
drawn = await queue.forward(x[:3], sample=[-1] * 30, temperature=9, allowed=[0, 70, 71, 49151])
await queue.synchronize()
return tops(output), output.distributions[1].entropy, drawn.tokens
""",
        x=x,
    )
    visible = np.tri(26, dtype=bool)
    visible[24:, 16:20] = visible[24, 2] = visible[25, 24] = False
    logits = reference.logits(x[:26], [*range(25), 90], visible)[24:]
    assert_tops(ours, logits)
    assert entropy == pytest.approx(-(softmax(logits[1]) * np.log(softmax(logits[1]))).sum(), abs=1e-3)
    assert {70, 71} <= set(tokens) <= {0, 70, 71, 49151}
    assert engine.pages_used == 0


def test_a_hidden_state_goes_back_in(do, reference, x):
    ours = do(
        TOPS + "(thought,) = inferlet.Embedding.allocate(1)\nqueue.forward(x[:4], hidden={-1: thought})\n"
        "return tops(await queue.forward([x[9], thought, x[10]], distributions=[-1]))",
        x=x,
    )
    with torch.no_grad():
        words = reference.model.model.embed_tokens(torch.tensor(x[9:11]))
        inputs = torch.stack(
            [words[0], reference.model.model(torch.tensor([x[:4]])).last_hidden_state[0, -1], words[1]]
        )
        assert_tops(ours, reference.model(inputs_embeds=inputs[None]).logits[0, -1:].numpy())


def test_pages_go_back_when_closed_or_unreachable(engine):
    result = engine.do("""
        with inferlet.Page.allocate(1)[0] as page:
            pass
        cycle = [inferlet.Page.allocate(200)]
        cycle.append(cycle)
        del cycle
        return len(inferlet.Page.allocate(256)), repr(page)
    """)
    assert result.value == [256, "<Page closed on SmolLM2-135M-Instruct>"]


def test_an_adapter_on_a_context_follows_its_updates_and_survives_a_checkpoint_and_an_export(
    engine, reference, x
):
    result = engine.do(f"""
        import base64
        async def top(ctx):
            found = await ctx.distribution()
            return found.ids, found.probs
        def context(adapter, seed=0):
            ctx = inferlet.Context()
            ctx.use_adapter(adapter, seed)
            ctx.extend({x[:6]})
            return ctx
        adapter = inferlet.Adapter(rank=2, alpha=4, population=1, sigma=0.02)
        tried, ctx = await top(context(adapter, 2**64 - 1)), context(adapter)
        fresh = await top(ctx)
        adapter.update([2**64 - 1], [True])
        last_only, checkpoint = await top(ctx), await adapter.save("sdk")
        inferlet.export("lora", [adapter])
        twins = [inferlet.Adapter.load(checkpoint), inferlet.Adapter.load("sdk"), inferlet.Adapter.from_export("lora")]
        inferlet.release("lora", "adapters")
        adapter.close()
        raw = (await inferlet.Queue().forward({x[:6]}, adapter=twins[0], distributions=[-1])).distributions[0]
        tops = [tried, (raw.ids, raw.probs), *[await top(context(twin)) for twin in twins]]
        return fresh, last_only, tops, twins[2].population, base64.b64encode(checkpoint).decode()
    """)
    fresh, last_only, tops, population, checkpoint = result.value
    assert_tops([fresh], reference.logits(x[:6])[-1:])
    with reference.adapted(safetensors.numpy.load(base64.b64decode(checkpoint)), 2):
        assert_tops(tops, [reference.logits(x[:6])[-1]] * 5)
    assert (last_only not in (fresh, tops[0]), population) == (True, 1)


def test_tokens_added_under_different_adapters_get_a_pass_each(engine, x):
    result = engine.do(f"""
        ctx = inferlet.Context()
        ctx.extend({x[:5]})
        ctx.use_adapter(inferlet.Adapter(), 1)
        ctx.extend({x[5:8]})
        ctx.use_adapter(None)
        await ctx.generate(1)
    """)
    assert [len(event.tokens) for event in result.of(events.PassSubmitted)] == [5, 3, 1]
    assert result.failure is None


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        ("inferlet.Queue(priority='urgent')", "ValueError: priority must be one of 'low', 'normal', 'high'"),
        ("inferlet.Page()", "TypeError: use Page.allocate(count)"),
        ("inferlet.Page.allocate(257)", "OutOfResources: the KV pool is exhausted: 257 more pages"),
        ("queue.forward('text')", "TypeError: inputs must be a list, not str"),
        ("queue.forward([])", "ValueError: inputs must have from 1 to 32768 items"),
        ("queue.forward([1], pages, 16)", "ValueError: pages has 1 items, but 17 slots take 2"),
        ("queue.forward([1], None, 3)", "TypeError: pages must be a list"),
        ("queue.forward([1], [3])", "TypeError: an item of pages must be of type Page, not int"),
        ("pages[0].close(); queue.forward([1], pages)", "ValueError: an item of pages has been closed"),
        ("queue.forward([1], sample=[1])", "ValueError: an index in sample must be from -1 to 0, not 1"),
        ("queue.forward([1], positions=[])", "ValueError: positions has 0 items for 1 inputs"),
        ("queue.forward([1], mask=[[False]])", "ValueError: the mask hides every slot from input 0"),
        (
            "queue.forward(inferlet.Embedding.allocate(1))",
            "ValueError: input 0 is an embedding that no pass has written",
        ),
        ("queue.copy(pages[0], pages[0], 9, 8)", "ValueError: 9 slots from offset 8 pass the end"),
        ("inferlet.export('a', [1])", "TypeError: items must be one or more pages"),
        (
            "ctx = inferlet.Context(); ctx.export('c')\n    try: inferlet.Page.from_export('c')\n    finally: inferlet.release('c')",
            "ValueError: the export 'c' is a context",
        ),
        ("inferlet.exports('things')", "ValueError: kind must be one of"),
        ("inferlet.Adapter(rank=0)", "ValueError: rank must be from 1 to 64"),
        (
            "inferlet.Adapter().update([1], [1])",
            "ValueError: there are 1 scores and 1 seeds for a population of 16",
        ),
        ("inferlet.Adapter.load(b'junk')", "ValueError: the checkpoint is not a whole safetensors file"),
        ("inferlet.Adapter.load('none')", "no checkpoint is saved as 'none'"),
        ("inferlet.Context().use_adapter(pages[0])", "TypeError: adapter must be of type Adapter, not Page"),
        ("inferlet.Context().hide('a')", "TypeError: start must be an int"),
        ("await inferlet.Context().score('a')", "ValueError: the context is empty"),
    ],
)
def test_misuse_raises_an_ordinary_exception(engine, misuse, message):
    start = "queue, pages = inferlet.Queue(), inferlet.Page.allocate(1)\n"
    assert (
        message
        in engine.do(
            f"{start}try:\n    {misuse}\nexcept Exception as e:\n    return f'{{type(e).__name__}}: {{e}}'"
        ).text
    )
