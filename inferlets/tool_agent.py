"""An agent that calls your own functions, with calls that always fit their schemas.

Give it a Python file of annotated functions, under Tools or with `--tools`.
`--tools example` takes the two that come with the gallery.
"""

import json

import inferlet


async def main(
    question: str = "How many metres are 26 miles?", max_calls: int = 1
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
    ctx.system(f"Use a tool to answer. The tools are:\n{listing}")
    ctx.user(question)
    for step in range(max_calls):
        ctx.assistant("The tool to use is", open=True)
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
    ctx.user(f"Now answer from that result, in one sentence: {question}")
    return await ctx.generate(48, 0)
