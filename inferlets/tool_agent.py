"""An agent that calls your own functions, with calls that always fit their schemas.

Give it a Python file of annotated functions, under Tools or with `--tools`.
`example` names the gallery's two. Small models often pick the wrong one.
"""

import json

import inferlet


async def main(
    question: str = "How many metres are 12 miles?", max_calls: int = 1
) -> str:
    if not inferlet.tools():
        return "This run has no tools. Give it some, such as `example`."
    ctx = inferlet.Context(tools=inferlet.tools())
    ctx.user(question)
    for step in range(max_calls):
        choice = "auto" if step else "required"
        turn = await ctx.generate(1024, 0, tool_choice=choice, thinking_budget=512)
        if not turn.tool_calls:
            return turn.content
        for call in turn.tool_calls:
            try:
                result = await inferlet.call(call["name"], **call["arguments"])
            except inferlet.ToolError as error:
                result = f"error: {error}"
            arguments = json.dumps(call["arguments"])
            inferlet.log(tool=call["name"], arguments=arguments, result=result)
            ctx.tool(result)
    ctx.assistant("The answer is:", open=True)
    return (await ctx.generate(48, 0, stop="\n", tool_choice="none")).strip()
