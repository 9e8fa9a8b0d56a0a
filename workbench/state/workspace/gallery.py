"""Groups and searches the example inferlets, and says which of them a model cannot run."""

import ast
import inspect
import tokenize
from collections.abc import Mapping
from pathlib import Path

from engine.protocol.features import refusal
from engine.protocol.values import ModelInfo
from inferlets import GALLERY, NEEDS
from workbench.client.programs import examples

Groups = dict[str, list[Path]]


def grouped_examples() -> Groups:
    left = examples()
    groups = {group: [left.pop(name) for name in names if name in left] for group, names in GALLERY.items()}
    groups.setdefault("Other", []).extend(left.values())
    return {group: paths for group, paths in groups.items() if paths}


def obstacles(models: Mapping[str, ModelInfo]) -> dict[str, str]:
    """Returns the reason for each example that the first model cannot run. The examples use that model."""
    if not (model := next(iter(models.values()), None)):
        return {}
    lacking = {name: [each for each in model.lacks if each in needs] for name, needs in NEEDS.items()}
    return {
        name: f"This example will fail. {refusal(model.name, found[0])}."
        for name, found in lacking.items()
        if found
    }


def read_docstring(path: Path) -> str:
    """Reads only the file's first token, because the rest may need a newer Python than this one."""
    try:
        with path.open("rb") as file:
            skipped = tokenize.ENCODING, tokenize.COMMENT, tokenize.NL
            first = next(token for token in tokenize.tokenize(file.readline) if token.type not in skipped)
        return inspect.cleandoc(str(ast.literal_eval(first.string))) if first.type == tokenize.STRING else ""
    except (OSError, ValueError, SyntaxError, tokenize.TokenError):
        return ""


def _words(text: str) -> list[str]:
    return text.lower().replace("_", " ").replace("-", " ").split()


def search(groups: Groups, docstrings: dict[Path, str], query: str) -> Groups:
    """Returns the examples with every word of `query`. Matches rank by name, then group, then docstring."""
    wanted = _words(query)

    def rank(group: str, path: Path) -> int | None:
        text = ""
        for place, more in enumerate((path.name, group, docstrings.get(path, "")), 1):
            text += " ".join(_words(more)) + " "
            if all(word in text for word in wanted):
                return 0 if _words(path.stem) == wanted else place
        return None

    ranked = [(rank(group, path), group, path) for group, paths in groups.items() for path in paths]
    matches = [(place, group, path) for place, group, path in ranked if place is not None]
    found: Groups = {}
    for _, group, path in sorted(matches, key=lambda match: match[0]):
        found.setdefault(group, []).append(path)
    return found
