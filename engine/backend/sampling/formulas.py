"""Defines the expressions over logits that a guest sends. Unlike `arithmetic`, it does not import torch."""

import math
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from engine.backend.sampling.settings import RawSampler, checked_sampler

MAX_NODES = 256
_LONGEST = 300  # A formula's text is cut off after this many characters.
_LEAVES = ("row", "array", "number", "biases")


class Term(Struct):
    """One node of an expression. `left` and `right` index earlier nodes. A row's or an array's `left` is its handle."""

    op: Literal[
        "row", "array", "number", "biases", "add", "sub", "mul", "div", "scale", "log_softmax", "keep", "ban"
    ]
    left: int = 0
    right: int = 0
    factor: float = 1.0  # This is also the value of a number.
    ids: list[int] = []
    biases: list[float | None] = []  # There is one for each of `ids`. None bans the token.


class Formula(Struct):
    nodes: list[Term]
    root: int
    question: Literal["top", "sample", "logprob", "entropy", "above", "kl", "js", "array"]
    other: int = 0  # A divergence compares the root with this node.
    count: int = 0
    number: float = 0.0  # "sample" draws with this uniform number. For "above" it is a share of the peak.
    ids: list[int] = []
    sampler: RawSampler = (1, 0, 1, 0, 1, 0, 0, 0)

    def __post_init__(self) -> None:
        if len(self.nodes) > MAX_NODES:
            raise ValueError(f"an expression can have {MAX_NODES} operands and operations")
        operations = [(at, node) for at, node in enumerate(self.nodes) if node.op not in _LEAVES]
        links = [(at, to) for at, node in operations for to in (node.left, node.right)]
        links += [(len(self.nodes), self.root), (len(self.nodes), self.other)]
        if not (all(0 <= to < at for at, to in links) and 0 <= self.number <= 1 and self.count >= 0):
            raise ValueError("the expression is malformed")
        unequal = any(node.op == "biases" and len(node.ids) != len(node.biases) for node in self.nodes)
        if unequal or not any(node.op == "row" for node in self.nodes):
            raise ValueError("the expression is malformed")
        if not all(math.isfinite(node.factor) for node in self.nodes):
            raise ValueError("a factor must be finite")
        checked_sampler(self.sampler)

    def spelled(self, names: Mapping[int, str]) -> str:
        """Returns the expression as text. `names` gives the name of each row, by its handle."""
        texts: list[str] = []

        def tight(index: int) -> str:
            return f"({texts[index]})" if self.nodes[index].op in ("add", "sub") else texts[index]

        for node in self.nodes:
            tokens = f"{len(node.ids):,} token{'s' * (len(node.ids) != 1)}"
            match node.op:
                case "row":
                    text = names[node.left]
                case "add":
                    text = f"{texts[node.left]} + {texts[node.right]}"
                case "sub":
                    text = f"{texts[node.left]} - {tight(node.right)}"
                case "mul" | "div":
                    text = f"{tight(node.left)} {'*' if node.op == 'mul' else '/'} {tight(node.right)}"
                case "scale":
                    text = f"{node.factor:g} * {tight(node.left)}"
                case "array":
                    text = "array"
                case "number":
                    text = f"{node.factor:g}"
                case "biases":
                    text = f"biases({tokens})"
                case "log_softmax":
                    text = f"log_softmax({texts[node.left]})"
                case _:
                    text = f"{node.op}({texts[node.left]}, {tokens})"
            texts.append(text if len(text) <= _LONGEST else text[:_LONGEST] + "…")
        return texts[self.root]
