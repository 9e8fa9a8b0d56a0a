"""Lists the patterns by which byte-level vocabularies split text before they merge its bytes."""

_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s+(?!\S)|\s+"
_CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
)


def _by_lines(words: str, digits: str, after_signs: str = r"\r\n", letters: str = r"\p{L}") -> str:
    return rf"{words}|{digits}| ?[^\s{letters}\p{{N}}]+[{after_signs}]*|\s*[\r\n]+|{_SPACES}"


_WORDS = rf"(?i:{_ENDINGS})|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+"
_FAMILIES = {
    "gpt-2 mpt olmo jais phi-2": rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}",
    # These split off each digit first, so the spaces before a digit end their piece of text.
    "smollm starcoder refact command-r exaone": (
        rf"{_ENDINGS}| ?\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+|\s+(?=\p{{N}})|{_SPACES}"
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 dbrx smaug-bpe glm4": _by_lines(_WORDS, r"\p{N}{1,3}"),
    "qwen2 deepseek-r1-qwen stablelm2": _by_lines(_WORDS, r"\p{N}"),
    "qwen35": _by_lines(_WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+"), r"\p{N}", letters=r"\p{L}\p{M}"),
    "tekken pixtral": _by_lines("|".join(_CASED_WORDS), r"\p{N}", r"\r\n/"),
    "gpt-4o llama4": _by_lines(
        "|".join(f"{word}(?i:{_ENDINGS})?" for word in _CASED_WORDS), r"\p{N}{1,3}", r"\r\n/"
    ),
}


def split_pattern(pre_tokenizer: str) -> str:
    """Returns the pattern for a GGUF pre-tokenizer, or "" if it splits nothing or has no known pattern."""
    return next((pattern for names, pattern in _FAMILIES.items() if pre_tokenizer in names.split()), "")
