"""An agent that acts by writing Python, which runs in a sandbox of its own.

Each attempt is listed under Runs, and an error goes back to the model.
Under Passes, Cached only grows: the KV is kept between turns.
"""

import asyncio
import contextlib
import io

import inferlet

FIELDS = {"code": {"type": "string"}}
CODE = {"type": "object", "properties": FIELDS, "required": ["code"]}
PYTHON = {"name": "python", "description": "Run a program.", "parameters": CODE}
EXAMPLE = {"code": "print(sum(1 for n in range(1, 51) if n % 3 == 0))"}


async def execute(cells: list[str]) -> str:
    """Run them in turn, as a notebook would, and give what the last printed."""
    names = {"__name__": "__main__"}
    for cell in cells:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(cell, names)
    return output.getvalue().strip()[:300]


async def main(
    task: str = "What is the sum of the squares of the numbers from 1 to 20?",
    attempts: int = 3,
    max_tokens: int = 160,
) -> str:
    ctx = inferlet.Context(tools=[{"type": "function", "function": PYTHON}])
    ctx.system("Answer with a short Python program that prints the result.")
    ctx.user("How many of the numbers from 1 to 50 are divisible by 3?")
    ctx.assistant(tool_calls=[{"name": "python", "arguments": EXAMPLE}])
    ctx.tool("16")
    ctx.assistant("The answer is 16.")
    ctx.user(task)
    cells: list[str] = []
    for _ in range(attempts):
        turn = await ctx.generate(max_tokens, temperature=0, tool_choice="python")
        if not turn.tool_calls:
            ctx.user("That was too long. Write a shorter program.")
            continue
        print(code := turn.tool_calls[0]["arguments"]["code"])
        try:
            run = inferlet.launch(execute, cells=[*cells, code])
            result = await asyncio.wait_for(run, 10)
        except (inferlet.RunFailed, TimeoutError) as error:
            ctx.tool(f"That failed: {str(error) or 'it took too long'}. Fix it.")
            continue
        ctx.tool(result or "That printed nothing. Print the result.")
        if result:
            print("->", result)
            ctx.assistant("The", open=True)
            return "The" + await ctx.generate(48, temperature=0, stop="\n")
        cells.append(code)
    return f"No result after {attempts} attempts."
