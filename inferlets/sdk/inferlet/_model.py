"""The models that the engine has loaded."""

from collections.abc import Iterable

from wit_world.imports import models

from inferlet import _checks, _host


class Model:
    """A loaded model. Get one from `inferlet.model()` or `Context.model`."""

    __module__ = "inferlet"

    def __init__(self, found: models.Model) -> None:
        self.name = found.name
        self.page_size = found.page_size
        self.vocab_size = found.vocabulary_size
        self._stop_ids = frozenset(found.stop_ids)

    def __repr__(self) -> str:
        return f"<Model {self.name}>"

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a generation."""
        return sorted(self._stop_ids)

    def tokenize(self, text: str) -> list[int]:
        """Adds no BOS. The spelling of a special token becomes that token."""
        return _host.call(models.tokenize, self.name, _checks.text("text", text))

    def detokenize(self, ids: Iterable[int]) -> str:
        """Special tokens are spelled out, and an incomplete character becomes U+FFFD."""
        if not isinstance(ids, Iterable):
            raise TypeError(f"ids must be a list of token ids, not {type(ids).__name__}")
        checked = [_checks.integer("a token id", token, 0, self.vocab_size - 1) for token in ids]
        return _host.call(models.detokenize, self.name, checked)


_found: dict[str, Model] = {}


def model(name: str | None = None) -> Model:
    """The model with this name or alias; without one, the first."""
    found = _host.call(models.find, None if name is None else _checks.text("name", name))
    return _found.setdefault(found.name, Model(found))
