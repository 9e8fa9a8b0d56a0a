"""Spells tokens and contexts, and describes them in words."""

import struct

from engine.protocol.points import POINTS
from workbench.state.lines import line_of
from workbench.state.spelling import bits, completed, counted, label, percent, spell
from workbench.state.tokens.branches import Branch, KnownPatch, Token
from workbench.state.tokens.reuse import why_missed

Stretches = tuple[tuple[str, bool], ...]  # text, and whether it is a mark that stands for something else

_ORIGINS = {
    "template": "from the chat template",
    "message": "from a chat message",
    "text": "filled in",
    "appended": "appended",
    "imported": "in imported pages",
    "generated": "generated",
    "scored": "given and scored",
    "draft": "a rejected draft",
}
_SHOWN_RIVALS = 5
_SHOWN_PATCHES = 12


def heading(branch: Branch) -> str:
    parts = [f"Context {branch.number}"]
    if branch.parent:
        parts.append(f"fork of {branch.parent.number}, sharing {counted(branch.inherited, 'token')}")
    if branch.site:
        parts.append(line_of(branch.site, branch.run.program))
    return " · ".join(parts)


def steered_at(layers: list[int]) -> str:
    return f"steered at layer{'s' * (len(layers) > 1)} {', '.join(map(str, layers))}"


def patched_at(patches: list[KnownPatch]) -> list[str]:
    """Returns a line for each point and kind of value, such as "z of heads 9.6, 9.9 set to 0"."""
    places: dict[tuple[str, str], list[str]] = {}
    for patch, data in sorted(
        patches, key=lambda each: (POINTS.index(each.patch.point), each.patch.layer, each.patch.head or 0)
    ):
        value = f"set to {struct.unpack('<f', data)[0]:g}" if len(data) == 4 else "replaced"
        place = f"{patch.layer}" if patch.head is None else f"{patch.layer}.{patch.head}"
        places.setdefault((patch.point, value), []).append(place)
    lines = []
    for (point, value), found in list(places.items())[:_SHOWN_PATCHES]:
        word = ("head" if point == "z" else "layer") + "s" * (len(found) > 1)
        more = f" and {len(found) - _SHOWN_PATCHES:,} more" * (len(found) > _SHOWN_PATCHES)
        lines.append(f"{point} of {word} {', '.join(found[:_SHOWN_PATCHES])}{more} {value}")
    return lines + ["and more"] * (len(places) > _SHOWN_PATCHES)


def stretches(token: Token) -> Stretches:
    """The token that ends a character shows it after its own bytes."""
    piece = token.piece
    if not b"\x80" <= piece[:1] < b"\xc0":
        return spell(piece)
    earlier, before = b"", token.previous
    while before and len(earlier) < 3:
        earlier, before = before.piece + earlier, before.previous
    first, *rest = spell(piece)
    whole = completed(earlier, piece)
    return (first, *spell(whole.encode()), *rest) if whole else (first, *rest)


def description(token: Token) -> str:
    """With its rivals."""
    forced = ", forced by the constraint" * (token.kind == "forced" and token.origin == "generated")
    removed = ", then removed" * (token.rewound and token.origin != "draft")
    removed = ", then computed again with other patches" if token.superseded else removed
    hidden = ", now hidden" * token.hidden
    lines = [f"{label(token.piece)}   id {token.id}, {_ORIGINS[token.origin]}{forced}{hidden}{removed}"]
    lines += [token.intervention] * bool(token.intervention)
    lines += [steered_at(token.steering).capitalize()] if token.steering else []
    lines += [f"Patched: {line}" for line in patched_at(token.patches)]
    lines += ["Reused from the prefix cache"] * token.reused
    lines += [why_missed(token)] if token.miss else []
    if combination := token.combination:
        alone = token.own.probability
        lines += [f"The model alone gave it {percent(alone)}"] if alone is not None else []
        lines.append(f"Picked from {combination.formula}:")
    if distribution := token.odds.distribution:
        rivals = list(zip(distribution.ids, distribution.probs, strict=True))[:_SHOWN_RIVALS]
        if (probability := token.probability) is not None and token.id not in dict(rivals):
            rivals.append((token.id, probability))
        pieces = token.branch.pieces
        lines += [f"{percent(p)}\t{label(pieces[each])}{' ✓' * (each == token.id)}" for each, p in rivals]
        facts = [f"rank {token.rank:,}" if token.rank else f"rank over {len(distribution.ids)}"]
        facts += [f"entropy {bits(distribution.entropy):.2f} bits"]
        facts += [f"{latency * 1e3:,.1f} ms"] if (latency := token.latency) is not None else []
        lines.append(" · ".join(facts + ["scored afterwards"] * (token.rescored and not combination)))
    return "\n".join(lines)
