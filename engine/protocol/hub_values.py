"""What the engine tells of the models on Hugging Face."""

from typing import Literal

from msgspec import Struct

from engine.protocol.values import ModelFacts

FIT_TOKENS = 4096  # A model fits if it does with a pool of this size.

Fit = Literal["yes", "tight", "no"]  # A tight one needs memory that is in use now.


class HubRepository(Struct, frozen=True):
    id: str
    downloads: int  # in the last 30 days
    gguf: bool  # If this is false, it has only safetensors.
    gated: bool

    @property
    def kind(self) -> str:
        return ("GGUF" if self.gguf else "safetensors") + ", gated" * self.gated


class HubModel(Struct, frozen=True):
    """A GGUF model in a repository, or a conversion that its safetensors allow."""

    source: str  # This names exactly this model.
    name: str  # This names it after the repository and a colon.
    file: str | None  # of its first part; None for a conversion
    size: int  # of the download
    memory: int  # Without `facts`, this counts only the weights.
    fit: Fit
    facts: ModelFacts | None = None
    problem: str | None = None  # a sentence that says why it cannot be loaded

    @property
    def verdict(self) -> str:
        fits = {"yes": "fits", "tight": "tight", "no": "too large"}
        return "unusable" if self.problem else fits[self.fit]


class HubListing(Struct, frozen=True):
    repository: str  # as a name spells it, with its revision
    models: list[HubModel]  # the smallest first
    meant: str | None  # the source of the model that the listed name stands for
    problem: str | None = None  # why no header could be read, or why the name means no model
