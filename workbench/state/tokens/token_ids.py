"""Guesses whether a variable's integers are token ids. Python gives a token id no type of its own."""

import itertools
import re
from collections.abc import Container

from engine.protocol.debugging import Variable

_ONE = {"token", "tok", "eos", "bos", "eot", "sample", "argmax"}
_SEVERAL = {"tokens", "toks", "ids", "tokenize"}
_MEASURES = {
    *("n", "num", "number", "max", "min", "len", "length", "lengths", "count", "counts", "total", "size"),
    *("sizes", "limit", "budget", "index", "indices", "idx", "pos", "position", "positions", "offset"),
    *(
        "offsets",
        "rank",
        "ranks",
        "per",
        "step",
        "steps",
        "layer",
        "layers",
        "head",
        "page",
        "pages",
        "shape",
    ),
}
_BRACKETED = re.compile(r"\([^()]*\)|\[[^][]*\]")
_LARGE = 256  # Counters and indices are usually smaller than this, and most token ids are larger.


def name_in(expression: str) -> str:
    """Returns the name that says most about a value: `ids` for `top.ids[0]`, and `len` for `len(ids)`."""
    while (bare := _BRACKETED.sub("", expression)) != expression:
        expression = bare
    return bare.rpartition(".")[2].strip()


def are_token_ids(expression: str, variable: Variable, seen: Container[int]) -> bool:
    """`seen` has the ids that the run has had in a context or a distribution."""
    ids, single = variable.ids, variable.type == "int"
    if not ids or variable.from_tokens:
        return bool(ids)
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name_in(expression)).lower())
    if _MEASURES.intersection(words):
        return False
    # A single number that is called `tokens` is a count, but `tokens[0]` is an id.
    plural = not single or expression.rstrip().endswith("]")
    if words and (words[-1] in _ONE or (plural and _SEVERAL.intersection(words))):
        return True
    if words[-1:] == ["id"]:
        return bool(_ONE.intersection(words)) or all(each in seen for each in ids)
    evenly_spaced = len({b - a for a, b in itertools.pairwise(ids)}) == 1 and len(ids) > 2
    return len(ids) > 1 and not evenly_spaced and max(ids) > _LARGE and all(each in seen for each in ids)
