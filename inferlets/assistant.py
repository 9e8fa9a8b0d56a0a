"""The program that answers in Chat. Copy it to decode in your own way.

One run gives one answer. Its request is a JSON message, such as
{"messages": [{"role": "user", "content": "Hello"}]}
"""

import inferlet


async def main() -> dict[str, object]:
    request = await inferlet.chat_request()
    ctx = request.context()
    answer = ctx.stream(**request.settings)
    # To see or change the parts, loop over answer.parts() and send each.
    await request.send_all(answer)
    return request.finish(ctx, answer.finish_reason)
