"""Exports a run's tokens and distributions as CSV and JSON. docs/inspector.md gives the fields."""

import csv
import io
import math
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from workbench.state.session.run_state import RunState
from workbench.state.spelling import bits
from workbench.state.tokens.branches import Token
from workbench.state.tokens.rivals import Rival, recorded

FORMAT_VERSION = 2

_FORMULA_STARTS = tuple("=+-@＝＋－＠")
_TOKEN_FIELDS = (
    *("token", "previous", "context", "position", "id", "text", "bytes", "kind", "hidden", "removed"),
    *("probability", "logprob", "rank", "entropy_bits", "sampler_probability", "latency_ms", "line", "pass"),
    *("recomputed", "formula", "model_probability", "file"),
)
_RIVAL_FIELDS = ("rank", "id", "text", "bytes", "logit", "probability", "sampler_probability", "removed_by")


def tokens_csv(run: RunState) -> bytes:
    return _csv(_TOKEN_FIELDS, (values for _, values in _tokens(run)))


def distributions_csv(run: RunState) -> bytes:
    rows = (
        [values[0], token.branch.number, token.position, rival.id == token.id, *_rival(rival)]
        for token, values in _tokens(run)
        for rival in recorded(token)
    )
    return _csv(("token", "context", "position", "chosen", *_RIVAL_FIELDS), rows)


def token_dicts(run: RunState) -> list[dict[str, Any]]:
    """Returns the tokens as a reader of `as_json` gets them."""
    tokens: list[dict[str, Any]] = msgspec.json.decode(as_json(run))["tokens"]
    return tokens


def as_json(run: RunState) -> bytes:
    """Returns the run as JSON. The logarithm of 0 is written as null, because JSON has no infinity."""
    tokens = [
        {
            **dict(zip(_TOKEN_FIELDS, values, strict=True)),
            "sampler": (choice := token.odds.choice) and choice.sampler,
            "distribution": [dict(zip(_RIVAL_FIELDS, _rival(each), strict=True)) for each in recorded(token)],
        }
        for token, values in _tokens(run)
    ]
    contexts = [
        {"context": branch.number, "model": branch.pieces.model and branch.pieces.model.name}
        for branch in run.tree.branches[:]
    ]
    document = {"version": FORMAT_VERSION, "program": run.program, "seed": run.seed, "contexts": contexts}
    return msgspec.json.encode({**document, "tokens": tokens})


def _spelled(piece: bytes) -> list[str]:
    return [piece.decode(errors="backslashreplace"), piece.hex(" ")]


def _tokens(run: RunState) -> Iterator[tuple[Token, list[Any]]]:
    tokens = [token for branch in run.tree.all_branches() for token in branch.tokens[:]]
    numbers: dict[Token | None, int] = {token: number for number, token in enumerate(tokens, 1)}
    for token in tokens:
        place = [numbers[token], numbers.get(token.previous), token.branch.number, token.position]
        kind = ["draft" if token.origin == "draft" else token.kind, token.hidden, token.rewound]
        _, distribution, choice = token.odds
        entropy, latency = distribution and bits(distribution.entropy), token.latency
        odds = [token.probability, token.logprob, token.rank, entropy, choice and choice.sampler_prob]
        origin = [latency and latency * 1e3, token.site and token.site.line, token.pass_id, token.rescored]
        alone = [token.combination and token.combination.formula, token.own.probability]
        yield (
            token,
            [
                *place,
                token.id,
                *_spelled(token.piece),
                *kind,
                *odds,
                *origin,
                *alone,
                token.site and token.site.file,
            ],
        )


def _rival(rival: Rival) -> list[Any]:
    odds = [rival.logit, rival.probability, rival.chance]
    return [rival.rank, rival.id, *_spelled(rival.piece), *odds, rival.stage]


def _cell(value: Any) -> Any:
    """Formats a CSV cell. A leading apostrophe stops a spreadsheet from reading text as a formula."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return float(f"{value:.8g}") if math.isfinite(value) else None
    if isinstance(value, str) and (
        value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("'", "\t", "\r"))
    ):
        return "'" + value
    return value


def _csv(fields: Iterable[str], rows: Iterable[list[Any]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(fields)
    writer.writerows(map(_cell, row) for row in rows)
    return text.getvalue().replace("\0", "\\x00").encode("utf-8-sig")  # Excel needs the byte order mark.
