"""Answers a client's commands about a model's tokenizer."""

from typing import TYPE_CHECKING

from engine.protocol.commands import Detokenize, ReadTokenizer, Tokenize, TokenizerInfo
from engine.protocol.errors import EngineError
from engine.protocol.values import check_text
from engine.runtime.contexts.paged_tokens import MAX_TOKENS

if TYPE_CHECKING:  # It imports torch, and the engine starts without that.
    from engine.backend.backend import Backend

Question = Tokenize | Detokenize | ReadTokenizer


def answer(backend: "Backend", command: Question) -> list[int] | str | TokenizerInfo:
    """A long text takes seconds, so call this off the event loop."""
    try:
        match command:
            case Tokenize(_, text, add_special, verbatim):
                check_text(text)
                if verbatim:
                    return backend.tokenizer.spell(text, None, prefixed=False)
                return backend.chat.fill([], text) if add_special else backend.tokenizer.encode(text)
            case Detokenize(_, tokens):
                return backend.tokenizer.detokenize(checked_tokens(backend, tokens))
            case ReadTokenizer():
                bos, eos, pad = (backend.named_tokens.get(f"{name}_token") for name in ("bos", "eos", "pad"))
                return TokenizerInfo(bos, eos, pad, backend.template.source)
    except ValueError as error:
        raise EngineError(f"{str(error)[:1].upper()}{str(error)[1:]}.") from None


def checked_tokens(backend: "Backend", tokens: list[int]) -> list[int]:
    if len(tokens) > MAX_TOKENS:
        raise ValueError(f"{len(tokens):,} tokens are more than the limit of {MAX_TOKENS:,}")
    backend.check_tokens(tokens)
    return tokens
