"""Reads a loaded model's tokens and chat template, and has llama.cpp tokenize plain text."""

import ctypes
import itertools
from contextlib import suppress
from pathlib import Path
from typing import Any

import llama_cpp.llama_cpp as llama
import msgspec
import regex

from engine.protocol.errors import EngineError

# llama.cpp splits text for these by hand. For others it may use std::regex, where a long word overflows the stack.
_SPLIT_BY_HAND = {
    *("gpt-2", "smollm", "olmo", "llama-bpe", "dbrx", "lfm2", "falcon-h1"),
    *("qwen2", "deepseek-r1-qwen", "qwen35", "gemma4"),
}
_WORD, _LONGEST_WORD = regex.compile(r"[\p{L}\p{M}]+|[^\p{L}\p{N}]+|\p{N}+"), 1000
# These frame gpt-oss's messages. llama.cpp takes them for ordinary tokens, which any text could then spell.
_FRAMING = (b"<|start|>", b"<|channel|>", b"<|constrain|>", b"<|message|>", b"<|end|>")
_ADDED = llama.LLAMA_TOKEN_ATTR_USER_DEFINED
# These are transformers' names for special tokens, with GGUF's. The misspelling is GGUF's own.
_NAMED = {"unk": "unknown", "sep": "seperator", "pad": "padding", "cls": "cls", "mask": "mask"}


def _cuts(text: str) -> list[int]:
    spans = (word.span() for word in _WORD.finditer(text))
    return [cut for low, high in spans for cut in range(low + _LONGEST_WORD, high, _LONGEST_WORD)]


class Vocabulary:
    """The part of `Weights` that deals with text. It does not own `handle`."""

    def __init__(self, handle: Any, path: Path) -> None:
        self.handle, self.path = handle, path
        self._vocab: Any = llama.llama_model_get_vocab(handle)
        self.vocabulary_size = llama.llama_vocab_n_tokens(self._vocab)
        self._kind = llama.llama_vocab_type(self._vocab)
        is_gemma4 = self._metadata("tokenizer.ggml.model") == "gemma4"
        self.pre_tokenizer = "gemma4" if is_gemma4 else self._metadata("tokenizer.ggml.pre")
        self._splits_by_recursion = (
            self._kind == llama.LLAMA_VOCAB_TYPE_BPE and self.pre_tokenizer not in _SPLIT_BY_HAND
        )
        scheme = self._metadata("tokenizer.ggml.metaspace.prepend_scheme")
        self.space_prefix = self._metadata("workbench.space_prefix") or scheme
        self._swallowing = set(self._metadata("workbench.swallowing_tokens").split())

    def _metadata(self, key: str) -> str:
        size = max(llama.llama_model_meta_val_str(self.handle, key.encode(), None, 0), 0)
        buffer = ctypes.create_string_buffer(size + 1)
        llama.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace")

    @property
    def chat_template(self) -> str | None:
        return self._metadata("tokenizer.chat_template") or None

    @property
    def tool_use_template(self) -> str | None:
        return self._metadata("tokenizer.chat_template.tool_use") or None

    @property
    def named_tokens(self) -> dict[str, str]:
        """The spellings of the special tokens that a chat template can name, such as `pad_token`."""
        stated = {name: self._metadata(f"tokenizer.ggml.{key}_token_id") for name, key in _NAMED.items()}
        ids = {name: int(token) for name, token in stated.items() if token.isdecimal()}
        found = {
            f"{name}_token": llama.llama_vocab_get_text(self._vocab, token).decode(errors="replace")
            for name, token in (ids | {"bos": self.bos, "eos": self.eos}).items()
            if token is not None and token < self.vocabulary_size
        }
        with suppress(msgspec.DecodeError):  # Only the files that we have converted have this key.
            saved = msgspec.json.decode(self._metadata("workbench.named_tokens"), type=dict[str, str])
            found = {name: text for name, text in saved.items() if name.endswith("_token")} | found
        return found

    @property
    def bos(self) -> int | None:
        return token if (token := llama.llama_vocab_bos(self._vocab)) >= 0 else None

    @property
    def eos(self) -> int | None:
        return token if (token := llama.llama_vocab_eos(self._vocab)) >= 0 else None

    @property
    def wants_bos(self) -> bool:
        return bool(llama.llama_vocab_get_add_bos(self._vocab))

    def is_special(self, token: int) -> bool:
        attributes = llama.llama_vocab_get_attr(self._vocab, token)
        if attributes & (llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN):
            return not self._is_html_tag(token)
        return bool(attributes & _ADDED) and llama.llama_vocab_get_text(self._vocab, token) in _FRAMING

    def is_added(self, token: int) -> bool:
        """Returns whether the token is found in a text before anything merges, as `<think>` is."""
        return bool(llama.llama_vocab_get_attr(self._vocab, token) & _ADDED)

    def swallows_space(self, token: int) -> bool:
        attributes = llama.llama_vocab_get_attr(self._vocab, token)
        return bool(attributes & llama.LLAMA_TOKEN_ATTR_RSTRIP) or str(token) in self._swallowing

    def ends_generation(self, token: int) -> bool:
        return bool(llama.llama_vocab_is_eog(self._vocab, token)) and not self._is_html_tag(token)

    def _is_html_tag(self, token: int) -> bool:
        """llama.cpp makes any `</s>` a stop token. In Qwen's and Gemma's vocabularies, it is ordinary text."""
        return (
            llama.llama_vocab_get_text(self._vocab, token) == b"</s>"
            and llama.llama_vocab_get_attr(self._vocab, token) & (llama.LLAMA_TOKEN_ATTR_NORMAL | _ADDED) > 0
            and token != self.eos
        )

    def pieces(self) -> list[bytes]:
        """The bytes of every token, with special ones spelled out."""
        buffer = ctypes.create_string_buffer(256)
        pieces = []
        for token in range(self.vocabulary_size):
            while (size := llama.llama_token_to_piece(self._vocab, token, buffer, len(buffer), 0, True)) < 0:
                buffer = ctypes.create_string_buffer(-size)
            pieces.append(buffer.raw[:size])
        by_bytes = self._kind == llama.LLAMA_VOCAB_TYPE_SPM
        if by_bytes and len({piece for piece in pieces if len(piece) == 1}) < 256:  # llama.cpp would abort
            raise EngineError(
                f"{self.path.name} has no tokens for single bytes, so it cannot spell every text."
            )
        return pieces

    def tokenize(self, text: str) -> list[int]:
        """Tokenizes as llama.cpp does, but adds no BOS. The spelling of a control token stays text."""
        cuts = _cuts(text) if self._splits_by_recursion and len(text) > _LONGEST_WORD else []
        parts = (text[low:high] for low, high in itertools.pairwise([0, *cuts, len(text)]))
        return list(itertools.chain.from_iterable(map(self._tokenize, parts)))

    def _tokenize(self, text: str) -> list[int]:
        data = text.encode()
        buffer = (llama.llama_token * (len(data) + 4))()  # a token per byte, and a leading space of three
        count = llama.llama_tokenize(self._vocab, data, len(data), buffer, len(buffer), False, False)
        if count < 0:
            buffer = (llama.llama_token * -count)()
            count = llama.llama_tokenize(self._vocab, data, len(data), buffer, len(buffer), False, False)
        return list(buffer[:count])
