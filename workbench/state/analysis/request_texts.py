"""Writes out the request that a run answers: its body, its rendered prompt and its response."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from workbench.state.session.run_state import RunState
from workbench.state.session.served import ServedRequest
from workbench.state.spelling import counted, label
from workbench.state.tokens.branches import Token
from workbench.state.tokens.reuse import finds_empty_cache, why_missed

_ENDINGS = {"stop": "stop", "length": "length (cut off)", "tool_calls": "tool_calls"}


class Prompt(NamedTuple):
    text: str = ""
    tokens: int = 0
    cached: int = 0  # So many characters came from the prefix cache.
    missed: Token | None = None
    miss: tuple[int, int] = (0, 0)  # These are the characters of that token.
    account: str = ""  # This says what the cache gave, and why it did not give more.
    avoidable: bool = False  # The miss is not merely where the request's new messages begin.


def indented(json: str) -> str:
    """Only the white space between the values changes."""
    try:
        return msgspec.json.format(json, indent=2)
    except (ValueError, RecursionError):
        return json


def _spelled(tokens: list[Token]) -> str:
    return b"".join([token.piece for token in tokens]).decode(errors="replace")


def _is_given(token: Token) -> bool:
    return token.origin != "generated" and not (token.origin == "appended" and token.source)


def _start_of_news(run: RunState, prompt: str) -> int:
    """Returns where the messages after the conversation's last answer begin, or the end if that is unknown."""
    request = run.request and run.request.asked()
    messages = [each for each in request.messages if not each.open] if request else []
    start = len(prompt)
    for message in itertools.takewhile(lambda each: each.role in ("user", "tool"), reversed(messages)):
        if (text := message.content.strip()) and (found := prompt.rfind(text, 0, start)) >= 0:
            start = found
    return start


def _rival(run: RunState, tokens: list[Token], index: int, others: Sequence[RunState]) -> str:
    """Names the same user's latest earlier run that has these tokens up to `index`, and another one there."""
    before = [token.id for token in tokens[:index]]
    for other in reversed(others):
        if other.started < run.started and other.user == run.user and other.models == run.models:
            theirs = next((each.tokens for each in other.tree.branches if each.tokens), [])
            departs = len(theirs) > index and theirs[index].id != tokens[index].id
            if departs and all(token.id == wanted for token, wanted in zip(theirs, before, strict=False)):
                return f" #{other.number} has “{label(theirs[index].piece)[:24]}”."
    return ""


def prompt_of(run: RunState, others: Sequence[RunState] = ()) -> Prompt:
    """Returns what the run's first context was given before the model drew a token in it.

    A miss is compared with the prompts of the `others`.
    """
    if not (branch := next((each for each in run.tree.branches if each.tokens), None)):
        return Prompt()
    first = branch.tokens[: branch.starts[1] if len(branch.starts) > 1 else None]
    tokens = list(itertools.takewhile(_is_given, first))
    reused = sum(token.reused for token in tokens)
    account = f"{reused:,} of {counted(len(tokens), 'token')} came from the cache." * branch.has_run
    prompt = Prompt(_spelled(tokens), len(tokens), len(_spelled(tokens[:reused])), account=account)
    if not ((missed := branch.missed) and missed.index < len(tokens)):
        return prompt
    prompt = prompt._replace(account=f"{account} {why_missed(missed)}".strip())
    if finds_empty_cache(missed):
        return prompt
    start, end = (len(_spelled(tokens[: missed.index + more])) for more in (0, 1))
    departs = missed.miss == "token"
    return prompt._replace(
        missed=missed,
        miss=(min(start, end - 1), end),
        account=prompt.account + (_rival(run, tokens, missed.index, others) if departs else ""),
        avoidable=missed.miss == "evicted" or (departs and end <= _start_of_news(run, prompt.text)),
    )


def response_of(request: ServedRequest) -> str:
    """The parts have headings, unless there is only content."""
    answer = request.answer
    calls = [
        (f"Call of {call.name}", indented(msgspec.json.encode(call.arguments).decode()))
        for call in answer.tool_calls
    ]
    parts = [("Reasoning", answer.reasoning), ("Content", answer.content), *calls, ("Error", answer.problem)]
    parts = [(name, text) for name, text in parts if text]
    if [name for name, _ in parts] == ["Content"]:
        return answer.content
    return "\n\n".join(f"── {name} ──\n{text}" for name, text in parts)


def outcome_of(run: RunState, request: ServedRequest) -> str:
    """Says how the answer ended, with its usage, or else how it stands."""
    answer, drawn = request.answer, counted(run.tree.generated, "token")
    if request.hung_up:
        return f"The client hung up after {drawn}."
    if answer.problem:
        return (
            "The request was refused." if answer.refusal else "The run failed, and the client got an error."
        )
    if not answer.finish_reason:
        return {
            "paused": f"Paused after {drawn}. The client waits.",
            "stopped": f"The run was stopped after {drawn}. {request.stop_reason}".strip(),
            "disconnected": "The window has left the server here.",
        }.get(run.status, f"{drawn} so far" if run.tree.generated else "No token yet")
    ending = f"stop at {answer.stop_string!r}" if answer.stop_string else _ENDINGS[answer.finish_reason]
    cached = f" ({answer.cached_tokens:,} cached)" * bool(answer.cached_tokens)
    reasoning = f" ({answer.reasoning_tokens:,} reasoning)" * bool(answer.reasoning_tokens)
    usage = f"{answer.prompt_tokens:,} prompt{cached} + {answer.completion_tokens:,} completion{reasoning}"
    return f"Finish reason: {ending}. Tokens: {usage}."
