"""Translates the settings that the APIs share: sampling, thinking and the form of the answer."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from workbench.server.endpoint.bodies import wrong

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]


class Sampling(Struct, kw_only=True):
    """The base of a request's body. It has the extra samplers of llama-server and vLLM too."""

    model: str = ""
    stream: bool = False
    seed: int | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    typical_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: Annotated[float, Meta(gt=0)] | None = None
    logit_bias: dict[Count, float] | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    top_n_sigma: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None

    def settings(self, max_tokens: int | None, stop: str | list[str] | None = None) -> dict[str, Any]:
        """Returns the arguments of `generate`. One that is None turns off what the model's makers recommend."""
        given = {name: getattr(self, name) for name in _SAMPLERS}
        given |= {"max_tokens": max_tokens, "stop": _stop_strings(stop)}
        if self.repetition_penalty is None:
            given["repetition_penalty"] = self.repeat_penalty
        settings = {name: value for name, value in given.items() if value is not None}
        if self.top_k in (-1, 0):
            settings["top_k"] = None
        if (self.top_n_sigma or 0) < 0:
            settings["top_n_sigma"] = None
        if self.top_p == 0:  # No mass at all leaves only the likeliest token.
            settings |= {"top_p": None, "top_k": 1}
        return settings


_SAMPLERS = [
    name for name in Sampling.__struct_fields__ if name not in ("model", "stream", "seed", "repeat_penalty")
]


def _stop_strings(stop: str | list[str] | None) -> list[str] | None:
    """Some clients send an empty string where they mean none."""
    return [each for each in ([stop] if isinstance(stop, str) else stop or []) if each] or None


def thinking(on: bool | None, budget: int | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns settings and template arguments. If `on` is None, the template's default holds."""
    budget = 0 if on is False else budget  # Some templates have no switch, and only this stops them.
    template = {} if on is None else {"enable_thinking": on, "thinking": on}
    return ({} if budget is None else {"thinking_budget": budget}), template


def reasoning_effort(effort: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Like `thinking`, for OpenAI's words. "none" turns thinking off, and the template gets any other."""
    settings, template = thinking(effort != "none" if effort else None)
    return settings, template | ({"reasoning_effort": effort} if effort and effort != "none" else {})


def answer_format(kind: str, schema: dict[str, Any] | None, field: str) -> dict[str, Any]:
    """Returns the settings for a format of OpenAI's. `field` is where its schema stands, or should."""
    if kind == "text":
        return {}
    if kind == "json_schema" and schema is None:
        raise wrong(field, "is required")
    return {"json_schema": {"type": "object", "additionalProperties": True} if schema is None else schema}
