"""What the window runs to explore from a token: it computes the context again, and grows a tree from its end.

The first blob is that context, as the window has worked it out. A checkpoint follows for each trained adapter in it.
"""

import asyncio
import base64
import json
from array import array
from bisect import bisect_right
from typing import Any, NamedTuple

import inferlet

Grown = tuple[inferlet.Distribution, list[inferlet.Page]]


class Node(NamedTuple):
    token: int
    lineage: list[int]  # the slots of the explored tokens that it follows
    probability: float  # of all of those and itself
    pages: list[inferlet.Page]  # where those slots are


def at(changes: list[Any], index: int, initial: Any) -> Any:
    found = bisect_right(changes, index, key=lambda change: change[0])
    return changes[found - 1][1] if found else initial


def sight(unseen: list[int], length: int) -> list[bool]:
    row = [True] * length
    for low, high in zip(unseen[::2], unseen[1::2], strict=True):
        row[low:high] = [False] * (high - low)
    return row


def likeliest(
    top: inferlet.Distribution, width: int, mass: float
) -> list[tuple[int, float]]:
    pairs = list(zip(top.ids, top.probs, strict=True))[:width]
    return [
        pair
        for rank, pair in enumerate(pairs)
        if not rank or sum(top.probs[:rank]) < mass
    ]


async def main(
    depth: int,
    width: int,
    mass: float,
    most: int,
    step: int,
    rival: int | None = None,
) -> str:
    given = json.loads(await inferlet.receive_blob())
    recipe, model = given["recipe"], inferlet.model(given["recipe"]["model"])
    adapters: dict[int | None, inferlet.Adapter | str] = {
        name: inferlet.Adapter.load(await inferlet.receive_blob(), model)
        for name in given["revisions"]
    }
    adapters |= {revision: name for name, revision in given["loras"].items()}
    queue, count = inferlet.Queue(model, "low"), len(recipe["tokens"])
    masked, page_size = model.supports("masks"), model.page_size
    pages = inferlet.Page.allocate(-(-(count + most * masked) // page_size), model)

    def vector(data: str) -> inferlet.Vector:
        return inferlet.Vector(array("f", base64.b64decode(data)), model)

    def adapted(index: int) -> dict[str, Any]:
        """Also gives the queue the input's patches. The index `count` stands for the explored tokens."""
        revision, seed = at(recipe["adapters"], index, None) or (None, 0)
        edits = at(recipe["edits"], index, []) if index < count else given["later"]
        queue._patches = [edit for edit in edits if not edit["adds"]]
        steer = {
            edit["layer"]: vector(edit["values"]) for edit in edits if edit["adds"]
        }
        return {"adapter": adapters.get(revision), "seed": seed, "steer": steer}

    sources = dict(recipe["vectors"])
    hidden = {
        source: inferlet.Embedding.allocate(1, model)[0]
        for source in sources.values()
    }
    inputs = dict(enumerate(recipe["tokens"]))
    inputs |= {index: hidden[source] for index, source in sources.items()}
    inputs |= {index: vector(data) for index, data in recipe["given"]}
    borders = {
        *range(step, count, step),
        *(index for index, _ in recipe["adapters"] + recipe["edits"]),
        count,
    }
    low = 0
    for high in sorted((borders | {source + 1 for source in hidden}) - {0}):
        rows = range(low, high)
        masks = [at(recipe["flips"], index, []) for index in rows]
        last = queue.forward(
            [inputs[index] for index in rows],
            pages,
            low,
            positions=recipe["positions"][low:high],
            mask=[sight(masks[index - low], index + 1) for index in rows]
            if any(masks)
            else None,
            hidden={
                index - low: hidden[index] for index in rows if index in hidden
            },
            distributions=[-1] * (high == count),
            **adapted(low),
        )
        low = high

    (top,) = (
        await last
    ).distributions  # also for a rival, so that it shows as picked from that
    first = likeliest(top, width, mass) if rival is None else [(rival, 1.0)]
    level = [Node(token, [], probability, pages) for token, probability in first]
    used = count

    async def as_tree(nodes: list[Node], position: int) -> list[Grown]:
        """Runs the nodes in one pass. A mask shows each of them only its own lineage."""
        mask = [
            sight(given["unseen"], count) + [False] * (used - count + len(nodes))
            for _ in nodes
        ]
        for slot, (node, row) in enumerate(zip(nodes, mask, strict=True), used):
            for seen in (*node.lineage, slot):
                row[seen] = True
        output = await queue.forward(
            [node.token for node in nodes],
            pages,
            used,
            positions=[position] * len(nodes),
            mask=[row[: slot + 1] for slot, row in enumerate(mask, used)],
            distributions=range(len(nodes)),
            **adapted(count),
        )
        return [(top, pages) for top in output.distributions]

    async def as_fork(node: Node, position: int) -> Grown:
        """Without masks, each node runs on a copy of its parent's last page."""
        whole, rest = divmod(position, page_size)
        own = [*node.pages[:whole], *inferlet.Page.allocate(1, model)]
        if rest:
            queue.copy(node.pages[whole], own[whole], rest)
        output = await queue.forward(
            [node.token], own, position, distributions=[0], **adapted(count)
        )
        return output.distributions[0], own

    for reach in range(1, depth + 1):
        # Each level gets its share of the tokens, and spends it on the likeliest paths.
        level = sorted(level, key=lambda node: -node.probability)[
            : (count + most - used) // (depth - reach + 1)
        ]
        children = []
        for low in range(0, len(level), step):
            nodes = level[low : low + step]
            position = recipe["positions"][-1] + reach
            grown = await (
                as_tree(nodes, position)
                if masked
                else asyncio.gather(*(as_fork(node, position) for node in nodes))
            )
            for slot, (node, (top, own)) in enumerate(
                zip(nodes, grown, strict=True), used
            ):
                children += [
                    Node(
                        token,
                        [*node.lineage, slot],
                        node.probability * probability,
                        own,
                    )
                    for token, probability in likeliest(top, width, mass)
                    if node.token not in model.stop_ids
                ]
            used += len(nodes)
        level = children
    return f"Explored {used - count} tokens."
