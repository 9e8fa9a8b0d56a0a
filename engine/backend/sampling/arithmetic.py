"""Evaluates expressions over rows of logits, and answers questions about them, on a model's thread."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from engine.backend.arrays import operations
from engine.backend.sampling import sampler
from engine.backend.sampling.formulas import Formula, Term
from engine.backend.sampling.settings import checked_sampler
from engine.backend.sampling.softmax import Softmax
from engine.protocol.values import RECORDED, Choice, Distribution
from engine.scheduler.work import Floats

_BARRED = np.float32(-np.inf)
_NO_ANSWER = {math.inf: "the logits have overflowed", -math.inf: "no token is left to choose from"}


class Evaluated(NamedTuple):
    value: Any
    logits: Floats
    # The remaining fields are set only for a question that is reported in an event.
    distribution: Distribution | None = None
    choice: Choice | None = None
    # Each operand has its own distribution, and its probabilities for the result's likeliest tokens.
    operands: Mapping[int, tuple[Distribution, list[float]]] = {}


def _log_softmax(logits: Floats) -> Floats:
    return operations.apply("log_softmax", logits)


def _apply(node: Term, earlier: list[Floats], leaves: Mapping[int, Floats], size: int) -> Floats:
    """Computes one node. A token barred in any operand stays barred, so no infinities cancel or flip sign."""
    match node.op:
        case "row" | "array":
            return leaves[node.left].astype(np.float32, copy=False)
        case "number":
            return np.array(node.factor, np.float32)
        case "biases":
            biases = np.zeros(size, np.float32)
            biases[node.ids] = [-np.inf if each is None else each for each in node.biases]
            return biases
        case "log_softmax":
            logits = earlier[node.left]
            return _log_softmax(logits) if logits.ndim and logits.max() != _BARRED else logits
        case "keep" | "ban":
            barred = np.full(size, node.op == "keep")
            barred[node.ids] = node.op == "ban"
            return np.where(barred, _BARRED, earlier[node.left])
    left = earlier[node.left]
    right = np.array(node.factor, np.float32) if node.op == "scale" else earlier[node.right]
    result = operations.apply("mul" if node.op == "scale" else node.op, left, right)
    for operand in (left, right):
        if operand.ndim:
            result[operand == _BARRED] = _BARRED
    return result


def _divergence(own: Floats, other: Floats) -> float:
    """Returns the KL divergence of `own` from `other`. Both hold log-probabilities."""
    possible = own > -np.inf
    weights = np.exp(own[possible], dtype=np.float64)
    return max(float(weights @ (own[possible] - other[possible])), 0.0)


def _possible(softmax: Softmax, count: int) -> Distribution:
    whole = softmax.distribution
    count = int((softmax.row[whole.ids[:count]] > -np.inf).sum())
    return Distribution(whole.ids[:count], whole.probs[:count], whole.entropy, whole.log_total)


def answer(formula: Formula, rows: Mapping[int, Floats], arrays: Mapping[int, Floats]) -> Evaluated | str:
    """Returns the answer to the formula's question, or a text that says why there is none."""
    values: list[Floats] = []
    leaves, size = {**rows, **arrays}, len(next(iter(rows.values())))
    with np.errstate(all="ignore"):
        for node in formula.nodes:
            values.append(_apply(node, values, leaves, size))
        root, other = values[formula.root], values[formula.other]
        if not root.shape == other.shape == (size,):
            return "the expression is malformed"
        if formula.question == "array":
            return Evaluated(None, root.copy())
        for logits in (root, other):
            if not math.isfinite(peak := logits.max()):
                return _NO_ANSWER.get(float(peak), "a token's logit is not a number")
        return _ask(formula, root, other, rows)


def _ask(formula: Formula, logits: Floats, other: Floats, rows: Mapping[int, Floats]) -> Evaluated:
    question = formula.question
    if question in ("kl", "js"):
        own, other = _log_softmax(logits), _log_softmax(other)
        middle = np.logaddexp(own, other) - np.float32(math.log(2)) if question == "js" else other
        parts = [_divergence(each, middle) for each in ((own, other) if question == "js" else (own,))]
        return Evaluated(total if math.isfinite(total := sum(parts) / len(parts)) else None, logits)
    if question == "above":
        floor = logits.max() + np.log(np.float32(formula.number))
        return Evaluated(((logits >= floor) & (logits > -np.inf)).nonzero()[0].tolist(), logits)
    softmax = Softmax.of(logits, max(formula.count, RECORDED))
    if question == "entropy":
        return Evaluated(softmax.distribution.entropy, logits)
    value: object = None
    recorded, choice = _possible(softmax, RECORDED), None
    if question == "sample":
        choice = sampler.sample(logits, checked_sampler(formula.sampler), formula.number)
    elif question == "top":
        value = _possible(softmax, formula.count)
    else:
        value = list(map(softmax.logprob, formula.ids))
    operands = {}
    for handle, row in rows.items():
        operand = softmax if row is logits else Softmax.of(row)
        operands[handle] = _possible(operand, RECORDED), [math.exp(operand.logprob(n)) for n in recorded.ids]
    return Evaluated(value, logits, recorded, choice, operands)
