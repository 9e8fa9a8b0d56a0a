"""Checks the parser of turns against the recorded outputs of `canitoolcall`. Exits 1 below 90%.

    pip install --no-deps --target SUITE canitoolcall==0.1.1
    python -m benchmarks.tool_calls SUITE

Each output is parsed whole, a character at a time, and in five random cuttings. It passes if all seven results
are equal and right. Reasoning and content may differ from the suite's in the whitespace at their ends, as its
rule `soft-v1` allows. The column `exact` allows no difference. A broken output must give no call.
"""

import argparse
import json
import random
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine.backend.text.turns import Turn, TurnFormat, format_of

_TARGET = 0.9
# The suite has no chat templates. Its list of a family's markers stands in for one, with these words added.
_FAMILIES = {
    "qwen3-hermes": "arguments <|im_start|>assistant",
    "qwen3-xml": "<|im_start|>assistant",
    "gemma4": "<|turn>model",
    "gpt-oss": "<|start|>assistant",
    "mistral": "",
    "llama": "ipython",
    "deepseek": "",
    "glm": "",
}


def _cuttings(text: str) -> Iterator[list[str]]:
    yield list(text)
    for seed in range(5):
        rng, pieces, start = random.Random(seed), [], 0
        while start < len(text):
            pieces.append(text[start : (start := start + rng.randint(1, 24))])
        yield pieces


def _comparable(value: Any) -> Any:
    """In JSON, 1 equals 1.0, but it does not equal true."""
    if isinstance(value, dict):
        return {key: _comparable(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_comparable, value))
    return isinstance(value, bool), value


def _verdict(form: TurnFormat, prefix: str, case: dict[str, Any]) -> tuple[str, Turn]:
    text, tools = case["raw_output"], case["tools"]
    turn = form.parse(prefix, text, tools)
    for pieces in _cuttings(text):
        parser = form.parser(prefix, tools)
        if Turn.of([part for piece in pieces for part in parser.feed(piece)] + parser.finish()) != turn:
            return "unsteady", turn
    if not (expected := case.get("expected")):
        passes = "no_tool_calls" in case["expected_error"]["accept"] or turn.content == text
        return "exact" if passes and not turn.tool_calls else "wrong", turn
    pairs = (turn.reasoning, expected["reasoning_content"] or ""), (turn.content, expected["content"] or "")
    if _comparable(turn.tool_calls) != _comparable(expected["tool_calls"]):
        return "wrong", turn
    if all(ours == theirs for ours, theirs in pairs):
        return "exact", turn
    return "right" if all(ours.strip() == theirs.strip() for ours, theirs in pairs) else "wrong", turn


def _measure(folder: Path) -> Counter[str]:
    """Counts the verdicts on one family's outputs, and prints each failure."""
    family = json.loads((folder / "family.json").read_bytes())
    prefixes = {model["repo"]: model["default_generation_prompt"] for model in family["reference_models"]}
    form = format_of(" ".join([*family["markers"], _FAMILIES[folder.name]]), None)
    counts: Counter[str] = Counter()
    for path in sorted(folder.glob("*.jsonl")):
        for case in map(json.loads, path.read_bytes().splitlines()):
            verdict, turn = _verdict(form, case.get("generation_prompt", prefixes[case["models"][0]]), case)
            counts[verdict] += 1
            if verdict not in ("exact", "right"):
                print(f"{verdict}: {case['id']}\n  {case['raw_output']!r}\n  {turn}", file=sys.stderr)
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", type=Path, help="a folder that holds the suite's fixtures, at any depth")
    suite = parser.parse_args().suite
    folders = {path.parent.name: path.parent for path in suite.rglob("family.json")}
    if missing := [name for name in _FAMILIES if name not in folders]:
        parser.error(f"{suite} has no fixtures for {', '.join(missing)}")
    rows = {name: _measure(folders[name]) for name in _FAMILIES}
    rows["all"] = whole = sum(rows.values(), Counter())
    print("family\toutputs\tright\texact")
    for name, counts in rows.items():
        print(name, counts.total(), counts["exact"] + counts["right"], counts["exact"], sep="\t")
    return int(whole["exact"] + whole["right"] < _TARGET * whole.total())


if __name__ == "__main__":
    sys.exit(main())
