"""Compute a long system prompt once, and reuse it in every later run.

Each question is a run of its own, listed under Runs. Only the first
computes the manual; run this again, and none does.
"""

import hashlib
import time

import inferlet

MANUAL = """You answer questions about the Harbour Library, in one sentence.
The library opens at 9 in the morning and closes at 6 in the evening.
It is closed on Sundays. A member may borrow five books at a time.
A loan lasts three weeks. A late book costs 20 cents a day.
The reading room is on the second floor, and the cafe is in the basement.
Membership is free for children, and costs 12 euros a year for adults.
Dogs may not come in. Printing costs 10 cents a page."""


async def answer(question: str, max_tokens: int) -> str:
    started = time.perf_counter()
    name = "manual " + hashlib.sha256(MANUAL.encode()).hexdigest()[:8]
    if cached := name in inferlet.exports():
        ctx = inferlet.Context.from_export(name)
    else:
        ctx = inferlet.Context()
        ctx.system(MANUAL)
        ctx.export(name)
    ctx.user(question)
    await ctx.distribution()
    wait = time.perf_counter() - started
    text = await ctx.generate(max_tokens, temperature=0)
    return f"[{'cached' if cached else 'computed'}, {wait:.2f} s] {text}"


async def main(max_tokens: int = 32) -> None:
    for question in ("How long does a loan last?", "Where is the cafe?"):
        print(question)
        run = inferlet.launch(answer, question=question, max_tokens=max_tokens)
        print(await run)
