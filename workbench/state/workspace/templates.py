"""Holds the templates of File > New. The first is the simplest."""

TEMPLATES = {
    "Question and answer": """import inferlet


async def main(prompt: str = "Hello!") -> str:
    ctx = inferlet.Context()
    ctx.user(prompt)
    return await ctx.generate(max_tokens=64)
""",
    "Chat": """import inferlet


async def main(system: str = "You are a helpful assistant.") -> None:
    ctx = inferlet.Context()
    ctx.system(system)
    print("Type a message below, or 'bye' to end the chat.")
    while True:
        try:
            message = await inferlet.receive()
        except EOFError:
            return
        if message == "bye":
            return
        ctx.user(message)
        inferlet.send(await ctx.generate(max_tokens=128, temperature=0.6))
""",
    "Raw completion": """import inferlet


async def main(prompt: str = "Once upon a time", max_tokens: int = 48) -> None:
    ctx = inferlet.Context()
    ctx.fill(prompt)  # no chat template: the model continues the text
    print(prompt, end="")
    async for text in ctx.stream(max_tokens=max_tokens, temperature=0.8):
        print(text, end="")
    print()
""",
    "Decode loop": """import random

import inferlet


async def main(prompt: str = "Once upon a time", max_tokens: int = 32) -> str:
    ctx = inferlet.Context()
    ctx.fill(prompt)
    start = len(ctx.tokens)
    for _ in range(max_tokens):
        choices = await ctx.distribution(top_k=8)
        # Your own rule for picking a token goes here.
        (token,) = random.choices(choices.ids, choices.probs)
        if token in ctx.model.stop_ids:
            break
        ctx.append(token)
    return prompt + ctx.model.detokenize(ctx.tokens[start:], continues=True)
""",
    "Parallel forks": """import asyncio

import inferlet


async def main(prompt: str = "Suggest a name for a bakery.", n: int = 3) -> None:
    ctx = inferlet.Context()
    ctx.user(prompt)
    forks = [ctx.fork() for _ in range(n)]  # they share the prompt's pages
    answers = await asyncio.gather(*(f.generate(max_tokens=32) for f in forks))
    for number, answer in enumerate(answers, 1):
        print(f"{number}. {answer}")
""",
}
