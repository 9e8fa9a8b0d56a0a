"""Reading and patching activations, and vectors as inputs, against transformers' hooks."""

# ruff: noqa: F811

import numpy as np
import pytest

from engine.protocol import events
from tests import tiny_families
from tests.engine.debug.support import Live, Past, tokens_of
from tests.inferlets.sdk.hooked import activations, logprobs
from tests.inferlets.sdk.test_inside import Lab, X, close, lab  # noqa: F401
from tests.reference import Reference
from tests.support import Engine

ALL = slice(None)
REFUSED = """
async def refused(call):
    try:
        if (result := call()) is not None:
            await result
    except (ValueError, TypeError, inferlet.OutOfResources, inferlet.ChatError) as error:
        return str(error)
"""


def computed(result):
    return [(each.position, len(each.tokens)) for each in result.of(events.PassSubmitted) if not each.reused]


def test_a_read_takes_one_pass_and_is_indexed_as_in_numpy(lab):
    result = lab.go(
        """
        ctx, model = on(X[:21]), inferlet.model()
        found = [
            await ctx.read("z"),
            await ctx.read("z", -1, [7, 2, 7], slice(1, None, 2)),
            await ctx.read("resid_pre", range(1, 3), -2),
            await ctx.read("pattern", None, slice(4, 9), 1),
            await ctx.read("mlp_out", 0, []),
        ]
        return [each.tolist() for each in found], found[-1].shape, model.points, model.head_size
        """
    )
    (whole, some, row, pattern, nothing), shape, points, head_size = result.value
    expected = activations(lab.reference, X[:21])
    for ours, theirs in [
        (whole, expected["z"]),
        (some, expected["z"][-1, [7, 2, 7], 1::2]),
        (row, expected["resid_pre"][1:3, -2]),
        (pattern, lab.reference.attention(X[:21])[:, 1, 4:9]),
    ]:
        assert np.shape(ours) == theirs.shape
        close(ours, theirs, 1e-3 * np.abs(theirs).max())
    assert (nothing, shape, head_size) == ([], [0, 256], expected["z"].shape[-1])
    assert {"resid_pre", "resid_mid", "resid_post", "z", "mlp_out", "pattern"} <= set(points)
    assert computed(result) == [(0, 21), (2, 6), (19, 1), (4, 5)]
    assert lab.pages_used == 0


def test_the_prefix_cache_serves_up_to_a_read_or_a_patch_and_never_gets_patched_pages(lab):
    result = lab.go(
        """
        await on(X[:57]).distribution()
        read = await on(X[:57]).read("resid_post", 1, slice(20, None))
        patched = on(X[:57])
        patched.patch("mlp_out", 0, 3.0, 35)
        found = [await all_of(await patched.logits())]
        other = on(X[1:58])
        other.patch("z", 1, 0, head=2)
        await other.distribution()
        found.append(await all_of(await on(X[1:58]).logits()))
        patched.patch("mlp_out", 0, None)
        return read.tolist(), *found, await all_of(await patched.logits())
        """
    )
    read, patched, plain, restored = result.value
    expected = activations(lab.reference, X[:57])["resid_post"][1, 20:]
    close(read, expected, 1e-3 * np.abs(expected).max())
    close(patched, logprobs(lab.reference, X[:57], ("mlp_out", 0, 35, 3.0))[-1])
    close(plain, lab.reference.logprobs(X[1:58])[-1])
    close(restored, lab.reference.logprobs(X[:57])[-1])
    assert computed(result) == [(0, 57), (16, 41), (32, 25), (0, 57), (0, 57), (48, 9)]


def test_a_patch_holds_in_later_forks_scores_drafts_and_exports_but_not_in_the_parent(lab):
    result = lab.go(
        """
        parent = on(X[:20])
        earlier, ctx = parent.fork(), parent.fork()
        ctx.patch("z", [0, 2], await on(X[30:50]).read("z", [0, 2], [17, 12], 1), [17, 12], 1)
        ctx.patch("mlp_out", 1, inferlet.Vector([0.25] * 256), slice(18, None))
        ctx.export("patched")
        imported = inferlet.Context.from_export("patched")
        inferlet.release("patched")
        found = [await all_of(await each.logits()) for each in (parent, earlier, ctx.fork(), imported)]
        scores = await ctx.score(X[20:24])
        drafted = await ctx.fork().generate(3, 0, allowed=X[20:21], drafter=lambda _: [X[20:21] * 2])
        imported.patch("z", None, None)
        return found, scores, drafted.logprobs, await all_of(await imported.logits())
        """
    )
    found, scores, drafted, partly = result.value
    z = activations(lab.reference, X[30:50])["z"]
    patches = [("z", layer, ([17, 12], 1), z[layer, [17, 12], 1]) for layer in (0, 2)]
    patches.append(("mlp_out", 1, slice(18, 20), 0.25))
    plain, patched = lab.reference.logprobs(X[:20])[-1], logprobs(lab.reference, X[:24], *patches)
    assert np.abs(plain - patched[19]).max() > 0.05
    close(found, [plain, plain, patched[19], patched[19]])
    close(scores, patched[range(19, 23), X[20:24]])
    close(drafted, logprobs(lab.reference, X[:20] + X[20:21] * 2, *patches)[19:, X[20]])
    close(partly, logprobs(lab.reference, X[:20], patches[-1])[-1])
    assert (12, 8) in computed(result)


def test_forks_with_other_patches_share_batches_wait_for_pages_and_send_one_value_once(lab):
    result = lab.go(
        """
        ctx = on(X[:20])
        value = await on(X[30:50]).read("resid_pre", 1)
        forks = [ctx.fork() for _ in range(300)]
        for index, fork in enumerate(forks):
            fork.patch("resid_pre", 1, value)
            fork.patch("z", 2, 0, head=index % 4)
        found = await asyncio.gather(*(fork.distribution(1) for fork in forks))
        return [each.probs[0] for each in found]
        """
    )
    shared = "resid_pre", 1, ALL, activations(lab.reference, X[30:50])["resid_pre"][1]
    expected = [
        logprobs(lab.reference, X[:20], shared, ("z", 2, (ALL, head), 0))[-1].max() for head in range(4)
    ]
    close(np.log(result.value), expected * 75)
    assert result.of(events.ContextEvicted)
    assert max(map(len, lab.batches(result))) >= 10
    assert sorted(len(each.data) for each in result.of(events.ValuesDefined)) == [4, 20 * 256 * 4]
    assert len(result.of(events.PatchDefined)) == 5


def test_tokens_run_again_under_the_adapter_that_they_were_added_under(lab):
    plain, adapted, first, read, patched, restored = lab.go(
        """
        ctx, adapter = on(X[:5]), inferlet.Adapter(rank=2, population=2, sigma=0.1)
        ctx.use_adapter(adapter, 3), ctx.extend(X[5:20])
        first = (await ctx.hidden()).tolist()
        ctx.use_adapter(None), ctx.extend(X[20:24])
        found = [await all_of(await each.logits()) for each in (on(X[:24]), ctx)]
        found += [first, (await ctx.read("resid_post", -1, 19)).tolist()]
        for value in 3, None:
            ctx.patch("mlp_out", 0, value, 2)
            found.append(await all_of(await ctx.logits()))
        return found
        """
    ).value
    assert min(np.abs(np.subtract(adapted, other)).max() for other in (plain, patched)) > 0.01
    close(read, first, 1e-3 * np.abs(first).max())
    close(restored, adapted)


def test_a_context_that_fills_the_pool_can_be_read(lab):
    found = lab.go(
        """
        ctx = on(X * 8)
        await ctx.distribution()
        return (await ctx.read("resid_post", 0))[::60, 0].tolist(), await all_of(await ctx.logits())
        """
    ).value
    close(found[0], activations(lab.reference, X * 8)["resid_post"][0, ::60, 0], 5e-3)
    close(found[1], lab.reference.logprobs(X * 8)[-1], 5e-3)


def test_an_embedding_stands_for_its_token_and_spells_nothing(lab):
    tokens, table, found, penalised, queued = lab.go(
        """
        ctx, model = on(X[:17]), inferlet.model()
        ctx.append(model.embeddings(X[17]))
        ctx.append(inferlet.Vector(model.embeddings(X[17:19])[1].tolist()))
        ctx.extend(X[19:40])
        ctx.export("soft")
        imported = inferlet.Context.from_export("soft")
        inferlet.release("soft")
        found = [await all_of(await each.logits()) for each in (ctx, imported)]
        other = on(X[:17])
        other.append(model.embeddings(5) * 2), other.append(model.embeddings(6)), other.extend(X[19:40])
        await other.distribution()
        other.rewind(23)
        other.extend(X[17:40])
        found.append(await all_of(await other.logits()))
        ctx.rewind(21)
        penalised = await ctx.generate(2, 0, allowed=[319], repetition_penalty=9, dry_multiplier=1, heal=True)
        output = await inferlet.Queue().forward([X[0], model.embeddings(X[1])], distributions=[-1], top=1)
        return imported.tokens, model.embeddings()[::50].tolist(), found, penalised.logprobs, output.distributions[0].probs
        """
    ).value
    assert tokens == [*X[:17], -1, -1, *X[19:40]]
    close(table, lab.reference.model.get_input_embeddings().weight.detach().numpy()[::50], 1e-6)
    close(found, lab.reference.logprobs(X[:40])[-1])
    close(penalised, lab.reference.logprobs([*X[:19], 319])[-2:, 319])
    close(queued, lab.reference.next_probs(X[:2]).max())


def test_a_conversation_goes_on_after_patches_and_vectors(do, reference):
    tokens, start, before, after = do(
        """
        ctx = inferlet.Context()
        ctx.user("Hi")
        ctx.patch("mlp_out", 3, 0, -1)
        start, before = len(ctx.tokens), await ctx.read("mlp_out", 3, slice(-2, None))
        ctx.append(ctx.model.embeddings(100))
        ctx.fill("Hello")
        ctx.user("Bye")
        after = await ctx.read("mlp_out", 3, [start - 2, start - 1])
        return ctx.tokens, start, abs(before).max(1).tolist(), abs(after).max(1).tolist()
        """
    )
    assert tokens.pop(start) == -1
    assert tokens == reference.chat(("user", "Hi"), ("assistant", "Hello"), ("user", "Bye"), prompt=True)
    assert start == len(reference.chat(("user", "Hi"), prompt=True))
    assert after == pytest.approx(before, 1e-3)
    assert before[0] > before[1] == 0


def test_scores_have_ranks_and_say_which_tokens_are_the_likeliest(lab):
    tokens = [*lab.reference.greedy(X[:9], 2), *X[9:12]]
    ranks, greedy, nothing = lab.go(
        f"scores = await on(X[:9]).score({tokens})\nreturn scores.ranks, scores.greedy, (await on([5]).score([])).ranks"
    ).value
    rows = lab.reference.logits(X[:9] + tokens)[8:-1]
    assert ranks == [int((row > row[token]).sum()) + 1 for row, token in zip(rows, tokens, strict=True)]
    assert (greedy, nothing) == ([True, True, False, False, False], [])


def test_mistakes_are_refused_with_the_reason_and_change_nothing(lab):
    calls = {
        "ctx.read('hook_z')": "has no point 'hook_z'; it has resid_pre, ",
        "ctx.read('blocks.2.attn.hook_z')": "resid_post. Use 'z' and the layer 2",
        "ctx.read('post', 1)": "resid_post. Use 'mlp_act'",
        "ctx.patch('z', 0, ctx.read('z', 0))": "not a coroutine; is an `await` missing?",
        "ctx.patch('z', 0, inferlet.Array.zeros(64) / 0)": "within ±1,000,000, but there is NaN",
        "ctx.read('z', 3)": "has layers 0 to 2",
        "ctx.read('z', 0, [1, 9])": "has positions 0 to 8, or -9 to -1, and not 9",
        "ctx.read('z', 0, head=4)": "has heads 0 to 3",
        "ctx.read('mlp_out', head=0)": "mlp_out has no heads",
        "ctx.read('z', 1.5)": "layer must be an int",
        "ctx.read('z', 0, slice(0, 4, 0))": "cannot be zero",
        "ctx.read('z', [0] * 2000, [0] * 2000)": "passes the limit",
        "on([]).read('z')": "the context is empty",
        "ctx.patch('pattern', 0, 0)": "can be read, but not patched",
        "ctx.patch('z', 0, inferlet.Vector([0] * 256))": "(256,) does not broadcast to this z's (9, 4, 64)",
        "ctx.patch('z', 0, float('nan'))": "finite",
        "ctx.patch('z', 0, 1e9)": "must lie within",
        "ctx.patch('z', 0, 'zero')": "value must be an Array, a Vector or a number",
        "on(X * 50).patch('z', None, 0, slice(0, None, 2))": "a context can have 16,384 patches",
        "ctx.append(inferlet.Array([1.0]))": "has 256 values, not 1",
        "adapted.patch('z', 0, 0)": "token 0 cannot be computed again: its adapter has changed since",
        "ctx.model.embeddings([320])": "must be from 0 to 319",
    }
    *messages, after = lab.go(
        f"""{REFUSED}
ctx, adapted, adapter = on(X[:9]), on([]), inferlet.Adapter(rank=2, population=2)
adapted.use_adapter(adapter), adapted.extend(X[:3]), adapter.update([1, 2], [0, 1])
return *[await refused(call) for call in [{", ".join(f"lambda: {call}" for call in calls)}]], await all_of(await ctx.logits())"""
    ).value
    for message, expected in zip(messages, calls.values(), strict=True):
        assert expected in (message or "")
    close(after, lab.reference.logprobs(X[:9])[-1])


def test_a_patched_run_can_be_visited_and_branched(lab):
    body = """
ctx = on(X[:20])
ctx.patch("z", 1, await on(X[30:50]).read("z", 1))
ctx.append(ctx.model.embeddings(X[20]))
ctx.patch("mlp_out", 0, 0.5)
for token in X[21:24]:
    text = await ctx.generate(1, 0, allowed=[token])
    ctx.patch("resid_pre", 2, 1, -1)
return text.logprobs
"""
    result = lab.go(body)
    z = "z", 1, slice(20), activations(lab.reference, X[30:50])["z"][1]
    expected = logprobs(lab.reference, X[:23], z, ("mlp_out", 0, ALL, 0.5), ("resid_pre", 2, [21, 22], 1))
    close(result.value, expected[-1, X[23]])
    run, moment = result.events[0].run, result.of(events.TokenChosen)[1].moment
    assert Past(lab, run, moment).locals()["token"] == str(X[22])
    again = Live.branch(lab, run, moment).finish()
    assert tokens_of(again) == X[21:24]
    close(again.value, expected[-1, X[23]])


def test_a_hybrid_is_read_and_patched_where_it_has_the_point():
    source, path = tiny_families.saved("qwen3_5_text")
    reference = Reference(source)
    with Lab(path, kv_tokens=1024, kv_type="f32", threads=1) as hybrid:
        read, shape, refusal, patched, restored = hybrid.go(
            f"""{REFUSED}
ctx = on([token % 250 for token in X])
await ctx.distribution()
ctx.patch("mlp_out", 0, 0.5, [20, 41])
patched = await ctx.score([9])
read, z = await ctx.read("resid_post", None, slice(30, 45)), await ctx.read("z", positions=-1)
ctx.patch("mlp_out", 0, None, 41)
return read.tolist(), z.shape, await refused(lambda: ctx.read("z", 0)), patched, await ctx.score([9])"""
        ).value
    tokens, patch = [token % 250 for token in X], ("mlp_out", 0, [20, 41], 0.5)
    expected = activations(reference, tokens, patch)["resid_post"][:, 30:45]
    close(read, expected, 5e-3 * np.abs(expected).max())
    close(patched, logprobs(reference, tokens, patch)[-1, 9], 5e-3)
    close(restored, logprobs(reference, tokens, ("mlp_out", 0, 20, 0.5))[-1, 9], 5e-3)
    assert shape[0] == len(reference.attention_layers)
    assert refusal.endswith(f"has no z; these layers have: {', '.join(map(str, reference.attention_layers))}")


@pytest.mark.slow
def test_patching_a_name_mover_of_gpt2_moves_the_logit_difference_as_in_transformers():
    reference = Reference("openai-community/gpt2")
    clean, corrupt = (
        reference.encode(f"When Mary and John went to the store, {name} gave a drink to")
        for name in ("John", "Mary")
    )
    names = reference.encode(" Mary John")
    with Engine("openai-community/gpt2:F32", kv_type="f32", kv_tokens=1024) as engine:
        found = engine.do(
            f"""
            clean, corrupt = inferlet.Context(), inferlet.Context()
            clean.extend({clean}), corrupt.extend({corrupt})
            z = await clean.read("z")
            async def difference(*heads):
                with corrupt.fork() as ctx:
                    for layer, head in heads:
                        ctx.patch("z", layer, z[layer, :, head], head=head)
                    mary, john = await (await ctx.logits()).logprob({names})
                    return mary - john
            return await asyncio.gather(difference(), difference((9, 9)), difference((9, 9), (9, 6), (10, 0)))
            """
        ).value
    z, expected = activations(reference, clean)["z"], []
    for heads in [], [(9, 9)], [(9, 9), (9, 6), (10, 0)]:
        patches = [("z", layer, (ALL, head), z[layer, :, head]) for layer, head in heads]
        expected.append(-np.diff(logprobs(reference, corrupt, *patches)[-1, names]).item())
    close(found, expected, 1e-2)
    assert found[0] < found[1] < found[2]
