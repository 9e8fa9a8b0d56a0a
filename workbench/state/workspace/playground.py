"""Writes the source of the inferlet that the playground runs."""

from workbench.state.workspace.settings import Play


def source_of(play: Play) -> str:
    """Raises ValueError if there is nothing to run."""
    turns = [(role, text) for role, text in play.turns if text]
    if not (turns if play.chat else play.text):
        raise ValueError("Type a message first." if play.chat else "Type a prompt first.")
    steps = [f"ctx.{role}({text!r})" for role, text in turns] if play.chat else [f"ctx.fill({play.text!r})"]
    if play.chat and turns[-1][0] == "assistant":
        steps[-1] = f"ctx.assistant({turns[-1][1]!r}, open=True)"
    options = [f"max_tokens={play.max_tokens}", f"temperature={play.temperature:g}"]
    options += [f"top_p={play.top_p:g}"] * (play.top_p < 1) + [f"seed={play.seed}"] * bool(play.seed)
    lines = ["ctx = inferlet.Context()", *steps, f"return await ctx.generate({', '.join(options)})"]
    return "import inferlet\n\n\nasync def main() -> str:\n" + "".join(f"    {line}\n" for line in lines)
