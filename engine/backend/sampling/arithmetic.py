"""Evaluates expressions over rows of logits, and answers questions about them, on a model's thread."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from engine.backend.sampling import sampler
from engine.backend.sampling.formulas import Formula, Term
from engine.backend.sampling.settings import checked_sampler
from engine.backend.sampling.softmax import Softmax
from engine.protocol.values import RECORDED, Choice, Distribution
from engine.scheduler.work import Floats


class Evaluated(NamedTuple):
    value: Any
    logits: Floats
    # The remaining fields are set only for a question that is reported in an event.
    distribution: Distribution | None = None
    choice: Choice | None = None
    # Each operand has its own distribution, and its probabilities for the result's likeliest tokens.
    operands: Mapping[int, tuple[Distribution, list[float]]] = {}


def _log_softmax(logits: Floats) -> Floats:
    return torch.from_numpy(logits).log_softmax(0).numpy()


def _apply(node: Term, earlier: list[Floats], rows: Mapping[int, Floats]) -> Floats:
    """Computes one node. A token barred in any operand stays barred, so no infinities cancel or flip sign."""
    if node.op == "row":
        return rows[node.left]
    left = earlier[node.left]
    match node.op:
        case "log_softmax":
            return _log_softmax(left)
        case "keep" | "ban":
            listed = np.zeros(len(left), bool)
            listed[node.ids] = True
            out, result = listed ^ (node.op == "keep"), left.copy()
        case "mul":
            out, result = left == -np.inf, left * np.float32(node.factor)
        case _:
            right = earlier[node.right]
            out = (left == -np.inf) | (right == -np.inf)
            result = left + right if node.op == "add" else left - right
    result[out] = -np.inf
    return result


def _divergence(own: Floats, other: Floats) -> float:
    """Returns the KL divergence of `own` from `other`. Both hold log-probabilities."""
    possible = own > -np.inf
    weights = np.exp(own[possible], dtype=np.float64)
    return max(float(weights @ (own[possible] - other[possible])), 0.0)


def _possible(softmax: Softmax, count: int) -> Distribution:
    whole = softmax.distribution
    count = int((softmax.logits[whole.ids[:count]] > -np.inf).sum())
    return Distribution(whole.ids[:count], whole.probs[:count], whole.entropy, whole.log_total)


def answer(formula: Formula, rows: Mapping[int, Floats]) -> Evaluated | str:
    """Returns the answer to the formula's question, or a text that says why there is none."""
    values: list[Floats] = []
    with np.errstate(all="ignore"):
        for node in formula.nodes:
            values.append(_apply(node, values, rows))
        for logits in (values[formula.root], values[formula.other]):
            if not math.isfinite(peak := logits.max()):
                return "the logits have overflowed" if peak == np.inf else "no token is left to choose from"
        return _ask(formula, values[formula.root], values[formula.other], rows)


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
