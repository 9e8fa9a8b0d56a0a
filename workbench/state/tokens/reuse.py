"""Says in words what a context took from the prefix cache, and why it did not get more."""

from engine.protocol.events import MissReason
from workbench.state.spelling import counted, label
from workbench.state.tokens.branches import Branch, Token

_REASONS: dict[MissReason, str] = {
    "token": "{place} departs from the nearest cached prompt, which has another token there.",
    "kernel": (
        "{place} is in the nearest cached prompt too, but was added there in another way. "
        "A fill or message of 64 tokens or more rounds differently from shorter ones and from generated text."
    ),
    "evicted": "{place} starts a page that was cached, but has made room for others.",
    "new": "{place} is the first token that no cached prompt reaches.",
}


def finds_empty_cache(token: Token) -> bool:
    return token.miss == "new" and not token.position


def why_missed(token: Token) -> str:
    if finds_empty_cache(token):
        return "The prefix cache was empty."
    place = f"“{label(token.piece)[:24]}” at position {token.position:,}"
    return _REASONS[token.miss].format(place=place) if token.miss else ""


def nearest_lookup(branch: Branch | None) -> Branch | None:
    """Returns the context, or else its nearest ancestor, whose tokens were looked up in the cache."""
    while branch and not (branch.reused or branch.missed):
        branch = branch.parent
    return branch


def account_of(branch: Branch) -> str:
    taken = counted(branch.reused, "token") if branch.reused else "nothing"
    why = f" {why_missed(branch.missed)}" if branch.missed else ""
    return f"Context {branch.number} reused {taken}.{why}"
