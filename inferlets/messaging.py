"""Texts and blobs, both ways. Each text gets a reply, each file a title.

Type in the console, or send a text file with its clip (--blob FILE).
An empty line ends it, and the whole exchange comes back as a blob.
"""

import asyncio
import contextlib

import inferlet


async def main(max_tokens: int = 48) -> None:
    transcript: list[str] = []

    async def reply(request: str) -> None:
        ctx = inferlet.Context()
        ctx.user(request)
        answer = await ctx.generate(max_tokens, temperature=0)
        transcript.append(f"> {request}\n{answer}\n")
        inferlet.send(answer)

    async def title_files() -> None:
        with contextlib.suppress(EOFError):
            while True:
                text = (await inferlet.receive_blob()).decode(errors="replace")
                tasks.create_task(reply(f"{text[:2000]}\n\nGive this a title."))

    async with asyncio.TaskGroup() as tasks:
        files = tasks.create_task(title_files())
        with contextlib.suppress(EOFError):
            while text := await inferlet.receive():
                await reply(text)
            files.cancel()
    inferlet.send_blob("".join(transcript).encode())
