"""An agent that calls tools between its thoughts, without leaving the engine.

A grammar keeps each action well formed. Under Passes, Cached only
grows: nothing is computed again after a tool has answered.
"""

import math
from collections.abc import Callable

import inferlet

PRICES = {"apple": 3, "bread": 4, "cheese": 9, "lamp": 37, "chair": 58}
TOOLS: dict[str, Callable[[str], int]] = {
    "price": lambda item: PRICES[item],
    "multiply": lambda numbers: math.prod(map(int, numbers.split(", "))),
}
ITEM, NUMBER = "|".join(PRICES), r"\d{1,9}"
ACTION = rf" (price\[({ITEM})|multiply\[{NUMBER}, {NUMBER}|answer\[{NUMBER})\]\n"
EXAMPLES = """Question: What do 12 apples cost?
Thought: I need the price of one apple.
Action: price[apple]
Observation: 3
Thought: I multiply 12 by 3.
Action: multiply[12, 3]
Observation: 36
Thought: I know the answer.
Action: answer[36]

Question: What do 7 chairs cost?
Thought: I need the price of one chair.
Action: price[chair]
Observation: 58
Thought: I multiply 7 by 58.
Action: multiply[7, 58]
Observation: 406
Thought: I know the answer.
Action: answer[406]
"""


async def main(question: str = "What do 23 lamps cost?", max_steps: int = 5) -> str:
    ctx = inferlet.Context()
    ctx.fill(f"{EXAMPLES}\nQuestion: {question}\n")
    for _ in range(max_steps):
        ctx.fill("Thought:")
        thought = await ctx.generate(32, 0, stop="\n")
        ctx.fill("\nAction:")
        action = await ctx.generate(temperature=0, regex=ACTION)
        tool, argument = action.strip(" ]\n").split("[")
        if tool == "answer":
            return argument
        observation = TOOLS[tool](argument)
        print(f"{thought.strip()}  {action.strip()} -> {observation}")
        ctx.fill(f"Observation: {observation}\n")
    return f"No answer after {max_steps} steps."
