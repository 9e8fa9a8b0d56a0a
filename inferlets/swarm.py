"""Three runs write stories as a pipeline, handing their work on over topics.

Each role is listed under Runs, with its own console. While one story
is being titled, the next is already being written.
"""

import asyncio
import itertools
import secrets

import inferlet

ROLES = {
    "plotter": "Invent the plot of a story about {}. Use one sentence.",
    "writer": "Write the opening sentence of this story: {}",
    "editor": "Suggest a short title for this story: {}",
}


async def work(team: str, role: str, to: str, count: int, max_tokens: int) -> None:
    inbox = inferlet.subscribe(team + role)
    inferlet.broadcast(team + "ready", role)
    for _ in range(count):
        story = await anext(inbox)
        ctx = inferlet.Context()
        ctx.user(ROLES[role].format(story.rpartition("\n")[2]))
        part = await ctx.generate(max_tokens, temperature=0.7, top_p=0.9)
        inferlet.broadcast(team + to, f"{story}\n{' '.join(part.split())}")


async def main(
    subjects: list[str] = ["a lost robot", "a brave snail", "the last library"],
    max_tokens: int = 40,
) -> None:
    team = f"{secrets.token_hex(2)}/"  # all runs share the topics
    ready, finished = (inferlet.subscribe(team + t) for t in ("ready", "finished"))
    common = {"team": team, "count": len(subjects), "max_tokens": max_tokens}
    chain = itertools.pairwise([*ROLES, "finished"])
    workers = [inferlet.launch(work, role=a, to=b, **common) for a, b in chain]

    async def direct() -> None:
        for _ in workers:  # a broadcast reaches only those who already listen
            await anext(ready)
        for batch in itertools.batched(subjects, 16):  # an inbox holds only 64
            for subject in batch:
                inferlet.broadcast(team + "plotter", subject)
            for _ in batch:
                print(await anext(finished), end="\n\n")

    await asyncio.gather(direct(), *workers)
