"""Attend only to the latest tokens, so that memory stays bounded.

This uses the layer under Context: its own pages, positions and mask.
Pages level off, but most models lose their way: see attention_sink.
"""

import inferlet


async def main(
    prompt: str = "Once upon a time, a fox set out to see the world.",
    window: int = 64,
    max_tokens: int = 96,
    temperature: float = 0.7,
) -> str:
    queue, model = inferlet.Queue(), inferlet.model()
    tokens, size = model.tokenize(prompt), model.page_size
    pages: list[inferlet.Page] = []
    first = done = 0  # the first token that has a slot; how many have been run
    for _ in range(max_tokens):
        while done - window >= first + size - 1:  # no input can see this page
            del pages[0]
            first += size
        while first + len(pages) * size < len(tokens):
            pages += inferlet.Page.allocate(1)
        new = range(done, len(tokens))
        mask = [[at - seen < window for seen in range(first, at + 1)] for at in new]
        output = await queue.forward(
            tokens[done:],
            pages,
            start=done - first,
            positions=new,
            mask=mask,
            sample=[-1],
            temperature=temperature,
        )
        if output.tokens[0] in model.stop_ids:
            break
        done, tokens = len(tokens), tokens + output.tokens
    return model.detokenize(tokens)
