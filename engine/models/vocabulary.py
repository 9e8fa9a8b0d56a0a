"""Writes a Hugging Face `tokenizer.json` as GGUF metadata."""

import json
import re
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

from engine.models.saved_model import TEMPLATE_FILES, read_json
from engine.protocol.errors import EngineError

_Json = dict[str, Any]
_LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN35_SPLIT = (
    _LLAMA3_SPLIT.replace("{1,3}", "")
    .replace(r"\p{L}+", r"[\p{L}\p{M}]+")
    .replace(r"\s\p{L}", r"\s\p{L}\p{M}")
)
# llama.cpp knows pre-tokenizers by name. A wrong guess would split text wrongly and silently.
_PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_LLAMA3_SPLIT, "ByteLevel"): "llama-bpe",
    (_LLAMA3_SPLIT.replace("{1,3}", ""), "ByteLevel"): "qwen2",
    (_QWEN35_SPLIT, "ByteLevel"): "qwen35",
}


def has_known_vocabulary(folder: Path) -> bool:
    try:
        _pre_tokenizer(read_json(folder / "tokenizer.json"))
    except (EngineError, KeyError):
        return False
    return True


def write_vocabulary(writer: gguf.GGUFWriter, folder: Path, config: _Json) -> None:
    tokenizer, settings = read_json(folder / "tokenizer.json"), read_json(folder / "tokenizer_config.json")
    model, pre_tokenizer = tokenizer["model"], _pre_tokenizer(tokenizer)
    tokens, types = _tokens(tokenizer, config["vocab_size"])
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    if pre_tokenizer is None:
        _write_sentencepiece(writer, _space_prefix(tokenizer, settings, config), tokens, merges)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre_tokenizer)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    generation = read_json(folder / "generation_config.json")
    _write_special_tokens(writer, tokens, tokenizer, settings, config | generation)
    write_named_tokens(writer, folder)

    saved = (read_json(folder / "chat_template.json") | settings).get("chat_template")
    listed: list[_Json] = saved if isinstance(saved, list) else [{"name": "default", "template": saved}]
    templates = {each["name"]: each["template"] for each in listed}
    for name, file in TEMPLATE_FILES.items():
        if (folder / file).exists():
            templates[name] = (folder / file).read_text(encoding="utf-8")
    found = filter(templates.get, TEMPLATE_FILES)
    writer.add_chat_template([{"name": name, "template": templates[name]} for name in found])


def write_named_tokens(writer: gguf.GGUFWriter, folder: Path) -> None:
    """Keeps the tokens that transformers gives to a chat template. GGUF has keys for only a few of them."""
    settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        settings |= more if isinstance(more := settings.get(key), dict) else {}
    texts = {key: each.get("content") if isinstance(each, dict) else each for key, each in settings.items()}
    named = {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}
    writer.add_string("workbench.named_tokens", json.dumps(named))


def _tokens(tokenizer: _Json, size: int) -> tuple[list[str], list[TokenType]]:
    model = tokenizer["model"]
    known = {}
    for text, token in model["vocab"].items():
        is_byte = model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", text)
        known[token] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in tokenizer.get("added_tokens", ()):
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        known[added["id"]] = added["content"], kind
    entries = [known.get(token, (f"[PAD{token}]", TokenType.UNUSED)) for token in range(size)]
    return [text for text, _ in entries], [kind for _, kind in entries]


def _pre_tokenizer(tokenizer: _Json) -> str | None:
    """Returns llama.cpp's name for the way that the tokenizer splits text, or None for SentencePiece."""
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE":
        raise EngineError(f"Cannot convert a {model['type']} tokenizer. Use a GGUF file of this model.")
    if model.get("byte_fallback"):
        return None
    root = tokenizer.get("pre_tokenizer") or {"type": "none"}
    steps = root.get("pretokenizers", [root])
    shape = tuple(step.get("pattern", {}).get("Regex", step["type"]) for step in steps)
    unusual = any(step.get("add_prefix_space") or step.get("individual_digits") is False for step in steps)
    # Qwen's composes accents first. llama.cpp does not, so `Tokenizer.normalized` does.
    tolerated = (None, {"type": "NFC"}) if _PRE_TOKENIZERS.get(shape) in ("qwen2", "qwen35") else (None,)
    if shape not in _PRE_TOKENIZERS or unusual or (tokenizer.get("normalizer") or None) not in tolerated:
        raise EngineError(
            f"Cannot convert this tokenizer: its way of splitting text ({' + '.join(shape)}) is not one "
            "that we know. Use a GGUF file of this model."
        )
    return _PRE_TOKENIZERS[shape]


def _space_prefix(tokenizer: _Json, settings: _Json, config: _Json) -> str:
    """Returns the form of SentencePiece's leading space, as `engine.backend.text.tokenizer` names it, or ""."""
    if config["model_type"] == "llama" and str(settings.get("tokenizer_class")).startswith("LlamaTokenizer"):
        # transformers builds this class from its settings, and ignores the rules in tokenizer.json.
        form = "always" if settings.get("legacy") else "first"
        return "" if settings.get("add_prefix_space") is False else form
    rules = json.dumps([tokenizer.get("normalizer"), tokenizer.get("pre_tokenizer")])
    forms = {'"Prepend"': "legacy", '"always"': "always", '"first"': "first"}
    return next((form for mark, form in forms.items() if mark in rules), "")


def _write_sentencepiece(
    writer: gguf.GGUFWriter, prefix: str, tokens: list[str], merges: list[list[str]]
) -> None:
    """llama.cpp merges the pair with the best score first, which is the order of the merge list."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(bool(prefix))
    writer.add_string("workbench.space_prefix", prefix)


def _write_special_tokens(
    writer: gguf.GGUFWriter, tokens: list[str], tokenizer: _Json, settings: _Json, config: _Json
) -> None:
    def ids(role: str) -> list[int]:
        named = settings.get(f"{role}_token")
        text = named["content"] if isinstance(named, dict) else named
        listed = config.get(f"{role}_token_id")
        found: list[Any] = [tokens.index(text)] if text in tokens else []
        found += listed if isinstance(listed, list) else [listed]
        return [token for token in dict.fromkeys(found) if token is not None]

    bos = ids("bos")
    if bos:
        writer.add_bos_token_id(bos[0])
    # GGUF has three slots for tokens that end a generation.
    slots = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, token in zip(slots, ids("eos"), strict=False):
        add(token)
    processor = json.dumps(tokenizer.get("post_processor"))
    prepended = '"single": [{"SpecialToken"' in processor
    writer.add_add_bos_token(bool(bos) and bool(prepended or settings.get("add_bos_token")))
    writer.add_add_eos_token(False)
    swallowing = [str(added["id"]) for added in tokenizer.get("added_tokens", ()) if added.get("rstrip")]
    writer.add_string("workbench.swallowing_tokens", " ".join(swallowing))
