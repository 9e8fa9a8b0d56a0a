"""The models that the engine has loaded."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from wit_world.imports import models as host_models

from inferlet import _checks, _host

if TYPE_CHECKING:
    from inferlet._arrays import Array


@dataclass(frozen=True)
class Distribution:
    """The likeliest next tokens, likeliest first.

    `probs` come from the softmax over the whole vocabulary at temperature 1 and are not renormalised.
    `entropy` is that of the whole softmax, in nats.
    """

    ids: list[int]
    probs: list[float]
    entropy: float


class Model:
    """A loaded model. Get one from `inferlet.model()` or `Context.model`."""

    __module__ = "inferlet"

    def __init__(self, found: host_models.Model) -> None:
        self.name = found.name
        self.page_size = found.page_size
        self.vocab_size = found.vocabulary_size
        self.layers, self.heads, self.hidden_size, self.head_size = found.shape
        self._stop_ids = frozenset(found.stop_ids)
        self._loras = tuple(found.loras)
        self._attention_layers = tuple(found.attention_layers)
        self._points = tuple(found.points)
        self._features = dict(found.features)

    def __repr__(self) -> str:
        return f"<Model {self.name}>"

    def __deepcopy__(self, _: object) -> "Model":
        return self

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a generation."""
        return sorted(self._stop_ids)

    @property
    def adapters(self) -> list[str]:
        """The names of the LoRA files that it was loaded with, for `Context.use_adapter`."""
        return list(self._loras)

    @property
    def attention_layers(self) -> list[int]:
        """The layers that have attention. A hybrid model's other layers are recurrent."""
        return list(self._attention_layers)

    @property
    def points(self) -> list[str]:
        """The points that `Context.read` and `Context.patch` know in this model, in a layer's order."""
        return list(self._points)

    def embeddings(self, ids: "int | Iterable[int] | Array | None" = None) -> "Array":
        """The tokens' embeddings, as `Context.append` takes them. An int gives one row, and None the whole table."""
        from inferlet import _arrays  # That module imports this one.

        given = ids.tolist() if isinstance(ids, _arrays.Array) else ids
        is_one = given is not None and not isinstance(given, Iterable)
        tokens = (
            None if given is None else _checks.tokens("ids", [given] if is_one else given, self.vocab_size)
        )
        rows = _arrays.held(_host.call(host_models.embeddings, self.name, tokens), self)
        return rows[0] if is_one else rows

    def supports(self, feature: str) -> bool:
        """Whether it has "masks", "positions", "splicing", "layers", "attention", "embeddings" or "adapters"."""
        if _checks.text("feature", feature) not in self._features:
            raise ValueError(f"feature must be one of {', '.join(self._features)}, not {feature!r}")
        return self._features[feature]

    def tokenize(self, text: str, *, continues: bool = False) -> list[int]:
        """Adds no BOS. The spelling of a special token becomes that token.

        SentencePiece puts a space before a text, unless it `continues` another.
        """
        return _host.call(host_models.tokenize, self.name, _checks.text("text", text), bool(continues))

    def detokenize(self, ids: Iterable[int], *, continues: bool = False) -> str:
        """Special tokens are spelled out, and an incomplete character becomes U+FFFD.

        The space that SentencePiece puts before a text is left out, unless the text `continues` another.
        """
        tokens = _checks.tokens("ids", ids, self.vocab_size)
        return _host.call(host_models.detokenize, self.name, tokens, bool(continues))

    def pieces(self, ids: Iterable[int]) -> list[bytes]:
        """The bytes of each token. A token may hold only a part of a character."""
        tokens = _checks.tokens("ids", ids, self.vocab_size)
        return [piece.encode("latin-1") for piece in _host.call(host_models.pieces, self.name, tokens)]


_found: dict[str, Model] = {}


def model(name: str | None = None) -> Model:
    """The model with this name or alias; without one, the first."""
    found = _host.call(host_models.find, None if name is None else _checks.text("name", name))
    return _found.setdefault(found.name, Model(found))


def models() -> list[str]:
    """The names of the loaded models, in the order they were loaded."""
    return host_models.names()


def checked_model(given: Any) -> Model:
    if given is not None and not isinstance(given, Model):
        raise TypeError(f"model must come from inferlet.model(name), not be a {type(given).__name__}")
    return given or model()
