"""Writes the inferlets that continue and score a plain text."""

import textwrap
from collections.abc import Mapping

from workbench.state.plain_text.passage import Prompt


def continuing(prompt: Prompt, arguments: Mapping[str, object]) -> str:
    """`arguments` are those of `generate`."""
    steps = ["ctx.fill(TEXT)"] * bool(prompt.text or not prompt.ids)
    if prompt.ids:  # Tokens that are added singly get the pages, and the exact numbers, of generated ones.
        steps += ["for token in TOKENS:", "    ctx.append(token)"]
    if prompt.rival is not None:
        steps += [
            f"rival = await ctx.generate(max_tokens=1, allowed=[{prompt.rival}])",
            'if rival.finish_reason == "stop":',
            '    return ""',
        ]
    given = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    steps.append(f"return {'rival + ' * (prompt.rival is not None)}await ctx.generate({given})")
    return _program(prompt, "str", steps)


def scoring(prompt: Prompt) -> str:
    steps = [
        "tokens = ctx.model.tokenize(TEXT)" + " + TOKENS" * bool(prompt.ids),
        'ctx.fill("")  # This adds BOS, if the model has one.',
        "if not ctx.tokens:",
        "    ctx.append(tokens[0])  # Nothing predicts the first token.",
        "logprobs = await ctx.score(tokens[1:] if tokens[:1] == ctx.tokens else tokens)",
        "return sum(logprobs)",
    ]
    return _program(prompt, "float", steps)


def _program(prompt: Prompt, result: str, steps: list[str]) -> str:
    lines = prompt.text.splitlines(keepends=True)
    head = (
        ["TEXT = (", *(f"    {line!r}" for line in lines), ")"] if lines[1:] else [f"TEXT = {prompt.text!r}"]
    )
    if prompt.ids:
        head.append("# The text goes on with exactly these tokens.")
        head += textwrap.wrap(f"TOKENS = {prompt.ids}", 100, subsequent_indent="    ")
    body = [f"    {step}" for step in ("ctx = inferlet.Context()", *steps)]
    return "\n".join(["import inferlet", "", *head, "", "", f"async def main() -> {result}:", *body, ""])
