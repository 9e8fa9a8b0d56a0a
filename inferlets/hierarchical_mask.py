"""Let each part of a document see its ancestors, but not its siblings.

So no part can colour another. The question then sees them all.
Under Passes, the whole document is still a single pass.
"""

import inferlet

Node = tuple[str, list["Node"]]

NOTES: Node = (
    "Travel notes.\n",
    [
        ("Italy:\n", [("In Rome we ate pizza.\n", []), ("Pisa was wet.\n", [])]),
        ("Spain:\n", [("In Madrid we saw a play.\n", []), ("Vigo was hot.\n", [])]),
    ],
)


def add(ctx: inferlet.Context, node: Node) -> None:
    text, children = node
    ctx.fill(text)
    for child in children:
        start = len(ctx.tokens)
        add(ctx, child)
        ctx.hide(start)


async def main(
    question: str = "Q: What did we eat in Rome?\nA: We ate",
    max_tokens: int = 16,
) -> str:
    ctx = inferlet.Context()
    add(ctx, NOTES)
    ctx.reveal()
    ctx.fill(question)
    return await ctx.generate(max_tokens, temperature=0, stop="\n")
