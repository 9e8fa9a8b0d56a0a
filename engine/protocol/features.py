"""Names what some models cannot do, and words the refusals."""

from typing import Literal

Feature = Literal["masks", "positions", "splicing", "layers", "attention", "embeddings", "adapters"]

# A model with recurrent layers lacks these.
HYBRID_LACKS: tuple[Feature, ...] = ("masks", "positions", "splicing")

_RECURRENT = "its recurrent layers read every token once, in order"
_UNUSUAL = "its graph is unusual"
_REFUSALS: dict[Feature, tuple[str, str]] = {
    "masks": ("hide tokens, or take a mask or a tree of drafts", _RECURRENT),
    "positions": ("take positions other than 0, 1, 2 and so on", _RECURRENT),
    "splicing": ("go on from pages that were not written one after the other", _RECURRENT),
    "layers": ("read or steer its layers", _UNUSUAL),
    "attention": ("show its attention", _UNUSUAL),
    "embeddings": ("read hidden states as embeddings, or feed them back", _UNUSUAL),
    "adapters": ("train adapters", "not every layer has Q, K and V projections of one shape"),
}


def spelled_lacks(lacks: tuple[Feature, ...]) -> list[str]:
    """Returns, for each feature, words that go on from "it cannot"."""
    return [_REFUSALS[feature][0] for feature in lacks]


def refusal(model: str, feature: Feature) -> str:
    return "{} cannot {}: {}".format(model, *_REFUSALS[feature])
