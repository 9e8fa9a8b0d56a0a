"""An agent that calls your own functions, with calls that always fit their schemas.

Give it a Python file of annotated functions, under Tools or with `--tools`.
`example` names the gallery's two. Small models often pick the wrong one.
"""

import json

import inferlet


async def main(
    question: str = "What day of the week was 20 July 1969?", max_calls: int = 1
) -> str:
    tools = {
        tool["function"]["name"]: tool["function"] for tool in inferlet.tools()
    }
    if not tools:
        return "This run has no tools. Give it some, such as `example`."
    ctx = inferlet.Context()
    listing = "\n".join(
        f"{name}: {tool['description']}" for name, tool in tools.items()
    )
    ctx.user(f"Question: {question}\n\nWhich of these tools answers it?\n{listing}")
    for step in range(max_calls):
        ctx.assistant("The best tool is", open=True)
        names = [*tools, "none"] if step else tools
        name = (
            await ctx.generate(temperature=0, choices=[f" {n}" for n in names])
        ).strip()
        if name not in tools:
            break
        ctx.fill(", with the arguments ")
        arguments = await ctx.generate(
            128, 0, json_schema=tools[name]["parameters"]
        )
        try:
            result = await inferlet.call(name, **json.loads(arguments))
        except (inferlet.ToolError, json.JSONDecodeError) as error:
            result = f"error: {error}"
        inferlet.log(tool=name, arguments=arguments, result=result)
        ctx.tool(json.dumps(result))
    ctx.user(question)
    ctx.assistant("According to the result,", open=True)
    return (await ctx.generate(48, 0, stop="\n")).strip()
