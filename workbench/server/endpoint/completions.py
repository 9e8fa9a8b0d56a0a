"""Answers OpenAI's /v1/completions, which continues bare prompts and can score them."""

import codecs
from collections.abc import Iterable, Sequence
from typing import Any

from workbench.client.chat import Answer, Logprob, Part, Request
from workbench.server.endpoint.bodies import convert, decode, wrong
from workbench.server.endpoint.choices import MOST_JOBS, Choices, Choosing, Rivals, spelled
from workbench.server.endpoint.settings import Count

_Decoder = codecs.getincrementaldecoder("utf-8")


class _Body(Choosing, kw_only=True):
    prompt: str | list[Any]
    echo: bool = False
    logprobs: Rivals | None = None
    suffix: str = ""
    best_of: int = 1


def _prompts(given: str | list[Any], most: int) -> Sequence[str | list[int]]:
    if isinstance(given, str):
        return [given]
    if not given:
        raise wrong("prompt", "must not be an empty list")
    if isinstance(given[0], int):
        return [convert(given, list[Count], "prompt")]
    if len(given) > most:
        raise wrong("prompt", f"has too many entries: with `n`, a request can ask for {MOST_JOBS:,} choices")
    prompts: list[str | list[int]] = convert(given, list[str | list[Count]], "prompt")
    return prompts


class _Text:
    """Writes one choice, in pieces or at once. An offset counts the characters of the choice's text."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._owes_echo = request.echo
        self._decoder, self._length = _Decoder("replace"), 0

    def more(self, answer: Answer, text: str, tokens: list[Logprob]) -> dict[str, Any]:
        """The first piece begins with the prompt, if that was asked for."""
        prompt, echo, offsets = "", list[Logprob](), list[int]()
        if self._owes_echo:
            self._owes_echo, echo = False, answer.echo
            prompt, offsets = self._echo(echo)
        if self._request.logprobs is None:
            return {"text": prompt + text, "logprobs": None}
        offsets += self._offsets(tokens)
        tokens = echo + tokens
        logprobs = {
            "tokens": [spelled(each.piece) for each in tokens],
            "token_logprobs": [each.logprob for each in tokens],
            "top_logprobs": [_rivals(each) for each in tokens],
            "text_offset": offsets,
        }
        return {"text": prompt + text, "logprobs": logprobs}

    def _echo(self, tokens: list[Logprob]) -> tuple[str, list[int]]:
        """A tokenizer can put a BOS or a space before a text. Those count for nothing, as the text lacks them."""
        offsets, prompt = self._offsets(tokens), self._request.prompt
        text = (
            prompt
            if isinstance(prompt, str)
            else b"".join(each.piece for each in tokens).decode(errors="replace")
        )
        added = max(self._length - len(text), 0)
        self._decoder, self._length = _Decoder("replace"), len(text)
        return text, [max(offset - added, 0) for offset in offsets]

    def _offsets(self, tokens: list[Logprob]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._length)
            self._length += len(self._decoder.decode(token.piece))
        return offsets


def _rivals(token: Logprob) -> dict[str, float | None] | None:
    """The token itself is always among them. Of two that are spelled alike, the likelier one stands."""
    if token.logprob is None:
        return None
    rivals: dict[str, float | None] = {}
    for each in (*token.top, token):
        rivals.setdefault(spelled(each.piece), each.logprob)
    return rivals


class Completion(Choices):
    _ID_PREFIX, _OBJECT, _CHUNK = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: bytes) -> None:
        given = decode(body, _Body)
        if given.suffix:
            raise wrong("suffix", "is not supported. Write the model's own markers for a gap into the prompt")
        if given.best_of > given.n:
            raise wrong("best_of", "is not supported above `n`. Ask for that many choices, with `logprobs`")
        settings = given.generation(given.max_tokens)
        requests = [
            Request(prompt=prompt, settings=settings, logprobs=given.logprobs, echo=given.echo)
            for prompt in _prompts(given.prompt, MOST_JOBS // given.n)
        ]
        self._ask(given, requests)
        self._texts = [_Text(job.request) for job in self.jobs]
        self._answers: Sequence[Answer] = ()

    def opening(self, answers: Sequence[Answer]) -> Iterable[bytes]:
        self._answers = answers
        return ()

    def part(self, index: int, part: Part) -> Iterable[bytes]:
        if not (part.content or part.logprobs):
            return ()
        more = self._texts[index].more(self._answers[index], part.content, part.logprobs)
        return [self._chunk({"index": index, **more, "finish_reason": None})]

    def end(self, index: int, answer: Answer) -> Iterable[bytes]:
        more = self._texts[index].more(answer, "", [])
        return [self._chunk({"index": index, **more, "finish_reason": answer.finish_reason})]

    def _choice(self, index: int, answer: Answer) -> dict[str, Any]:
        more = self._texts[index].more(answer, answer.content, answer.logprobs)
        return {"index": index, **more, "finish_reason": answer.finish_reason}
