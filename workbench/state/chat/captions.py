"""Says in words how an answer came about: its model and settings, its speed, and why it ended."""

import json
from typing import Any

from workbench.client.chat import ToolCall
from workbench.state.chat.tree import Origin, Turn
from workbench.state.spelling import counted, duration
from workbench.state.workspace.samplers import CONTROLS


def spelled_call(call: ToolCall) -> str:
    arguments = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in call.arguments.items())
    return f"{call.name}({', '.join(arguments)})"


def cut_mark(turn: Turn) -> str:
    """Says why an answer is not whole, or returns "" if it is."""
    most = turn.origin.settings.get("max_tokens") if turn.origin else None
    limit = "the length limit"
    if most and turn.speed:
        limit = (
            "the end of the context" if turn.speed.tokens < most else f"the limit of {counted(most, 'token')}"
        )
    marks = {
        "length": f"Cut off at {limit}.",
        "stopped": "Stopped.",
        "unfinished": "Interrupted.",
        "failed": "Failed." if turn.role == "assistant" else "",
    }
    return marks.get(turn.ending, "")


def _choices(origin: Origin) -> dict[str, Any]:
    thinking = {True: "on", False: "off"}.get(origin.template.get("enable_thinking", ""))
    return origin.settings | ({"thinking": thinking} if thinking else {})


def author(turn: Turn) -> str:
    if not turn.origin:
        if turn.ending in ("stop", "tool_calls"):
            return "Assistant, from the request"
        return "Assistant, as you wrote it" if turn.ending == "typed" or not turn.empty else "Assistant"
    return " · ".join(filter(None, [turn.origin.model, turn.origin.program]))


def differences(turn: Turn, other: Turn) -> str:
    """Lists the settings in which an answer differs from another."""
    own, others = (_choices(each.origin) if turn.origin and each.origin else {} for each in (turn, other))
    names = [name for name in own | others if own.get(name) != others.get(name)] if others else []
    return " · ".join(f"{_label(name)} {own.get(name, 'unset')}" for name in names)


def _label(name: str) -> str:
    return CONTROLS[name].label if name in CONTROLS else name.replace("_", " ").capitalize()


def speed(turn: Turn) -> str:
    if not (facts := turn.speed):
        return ""
    parts = [counted(facts.length, "token"), *[f"{facts.rate:,.1f} tokens/s"] * bool(facts.rate)]
    return " · ".join(parts + [f"{facts.wait:,.2f} s wait"] * bool(facts.wait))


def details(turn: Turn) -> str:
    lines = []
    if facts := turn.speed:
        lines += [f"The first token came after {duration(facts.wait)}."] * bool(facts.wait)
        lines.append(
            f"The prompt had {counted(facts.prompt, 'token')}, {facts.reused:,} of them from the cache."
        )
    if turn.origin:
        lines.append(", ".join(f"{_label(name)} {value}" for name, value in _choices(turn.origin).items()))
        lines.append(f"The run's seed was {turn.origin.seed}.")
    return "\n".join(lines)
