"""An agent that calls tools between its thoughts, without leaving the engine.

`tool_choice` keeps each call well formed. Under Passes, Cached only
grows: nothing is computed again after a tool has answered.
"""

from typing import Any

import inferlet

PRICES = {"apple": 3, "bread": 4, "cheese": 9, "lamp": 37, "chair": 58}
ACTIONS: Any = {"price": lambda item: PRICES[item], "multiply": lambda a, b: a * b}
NUMBER = {"type": "integer", "minimum": 0, "maximum": 10**9}


def tool(name: str, about: str, /, **fields: Any) -> dict[str, Any]:
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    function = {"name": name, "description": about, "parameters": schema}
    return {"type": "function", "function": function}


TOOLS = [
    tool("price", "The price of one item.", item={"enum": list(PRICES)}),
    tool("multiply", "The product of two numbers.", a=NUMBER, b=NUMBER),
    tool("answer", "Give the final answer.", total=NUMBER),
]


def add_example(ctx: inferlet.Context, n: int, item: str) -> None:
    def step(thought: str, result: object, name: str, **arguments: Any) -> None:
        call = {"name": name, "arguments": arguments}
        ctx.assistant(f"Thought: {thought}.", tool_calls=[call])
        ctx.tool(result)

    price, total = PRICES[item], n * PRICES[item]
    ctx.user(f"What do {n} {item}s cost?")
    step(f"First, I need the price of one {item}", price, "price", item=item)
    step(f"Next, I multiply {n} by {price}", total, "multiply", a=n, b=price)
    step("Last, I give the answer", "Done.", "answer", total=total)
    ctx.assistant("Done.")


async def main(question: str = "What do 23 lamps cost?", max_steps: int = 5) -> str:
    ctx = inferlet.Context(tools=TOOLS)
    add_example(ctx, 12, "apple")
    add_example(ctx, 7, "chair")
    ctx.user(question)
    for _ in range(max_steps):
        ctx.assistant("Thought:", open=True)
        thought = await ctx.generate(32, 0, regex=r"[^\n.<]{1,60}\.\n")
        turn = await ctx.generate(temperature=0, tool_choice="required")
        for call in turn.tool_calls:
            name, arguments = call["name"], call["arguments"]
            if name == "answer":
                return str(arguments["total"])
            result = ACTIONS[name](**arguments)
            print(f"{thought.strip()}  {name} {arguments} -> {result}")
            ctx.tool(result)
    return f"No answer after {max_steps} steps."
