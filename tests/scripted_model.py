"""A model whose next token depends only on the last one, so that a test knows what it will say.

It thinks `abcdef`, and answers `XYZ`. Each row of `SCRIPT` ranks the tokens that follow one token. A test
takes another path by banning the likelier ones.
"""

import gguf
import numpy as np

from engine.protocol.commands import LoadModel
from engine.protocol.values import ModelOptions

CONTEXT = 640
STOP = "<|im_end|>"
CALL = {"name": "tide", "arguments": {"port": "Brest"}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "", "parameters": {"type": "object", **rest}},
    }
    for name, rest in (
        ("tide", {"properties": {"port": {"enum": ["Brest"]}}, "required": ["port"]}),
        ("wind", {"properties": {"knots": {"const": 7}}, "required": ["knots"]}),
    )
]
_NAME, _ARGUMENTS = '\n{"name": "tide", ', '"arguments": {"port": "Brest"}}\n'
SCRIPT = {
    "\n": ["<think>", "a", "X", "<tool_call>"],
    "<think>": ["\na"],
    **{first: [second] for first, second in ("ab", "de", "XY", "YZ")},
    "\na": ["b"],
    "b": ["c", b"\xe2"],  # The second path spells a euro sign in three tokens.
    b"\xe2": [b"\x82"],
    b"\x82": [b"\xac"],
    b"\xac": ["c"],
    "c": ["d", "</", STOP],
    "</": ["think>"],  # These two only spell the marker.
    "think>": ["d"],
    "e": ["f\n", "f"],
    "f\n": ["</think>", "a"],
    "</think>": ["\n\n"],
    "\n\n": ["X", "<tool_call>"],
    "Z": [STOP, "X"],
    "<tool_call>": [_NAME],
    _NAME: [_ARGUMENTS],
    _ARGUMENTS: ["</tool_call>"],
    "</tool_call>": [STOP],
    # gpt-oss has channels.
    "t": ["<|channel|>"],
    "<|channel|>": ["analysis", "final"],
    "analysis": ["<|message|>"],
    "final": ["<|message|>"],
    "<|message|>": ["a", "X"],
    "f": ["<|end|>", "[/THI"],
    # Here, Mistral's markers are several tokens.
    "]": ["[TH", "X"],
    "[TH": ["INK]"],
    "INK]": ["a"],
    "[/THI": ["NK]", "NK]X"],
    "NK]": ["X"],
}
_CONTROL = [
    STOP,
    "<|im_start|>",
    "<|start|>",
    "<|end|>",
    "<|channel|>",
    "<|message|>",
    "<|call|>",
    "<|return|>",
]
_ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

_TAGS = (
    "{% if tools %}<|im_start|>system\n{{ tools | map(attribute='function.name') | join(' ') }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
)
TEMPLATES = {
    "tags": _TAGS,  # The argument `opening` can open the thinking, or turn it off.
    "channels": "{# tools #}{% for m in messages %}<|start|>{{ m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
    "unmarked": "{# ipython tools #}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}",
    # It opens an answer without a token.
    "brackets": "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% else %}"
    "{% if m.reasoning_content %}[THINK]{{ m.reasoning_content }}[/THINK]{% endif %}{{ m.content }}<|im_end|>"
    "{% endif %}{% endfor %}",
}


def _bytes(piece):
    return piece if isinstance(piece, bytes) else piece.encode()


_SINGLE = [bytes([byte]) for byte in range(256)]
_NAMED = [each for token, later in SCRIPT.items() for each in (token, *later)]
_PIECES = list(dict.fromkeys([*_SINGLE, *map(_bytes, [*_CONTROL, *_ADDED, *_NAMED])]))


def token(piece):
    return _PIECES.index(_bytes(piece))


def text_of(tokens):
    return b"".join(_PIECES[each] for each in tokens).decode()


def without(*pieces):
    """Returns a `logit_bias` that all but bans these tokens, as JSON can have it."""
    return {token(each): -1000 for each in pieces}


def write(path, template=None, numbers=None):
    """Each token's embedding is an axis of its own. The layer adds nothing, so the output matrix is the script."""
    width, count = 320, len(_PIECES)
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    spelling = {byte: chr(byte) for byte in printable} | {byte: chr(256 + n) for n, byte in enumerate(others)}
    kinds = {token(each): gguf.TokenType.CONTROL for each in _CONTROL}
    kinds |= {token(each): gguf.TokenType.USER_DEFINED for each in _ADDED}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(32)
    writer.add_block_count(1)
    writer.add_head_count(5)
    writer.add_layer_norm_rms_eps(1e-9)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(["".join(map(spelling.get, piece)) for piece in _PIECES])
    writer.add_token_merges([f"{spelling[10]} {spelling[10]}"])
    writer.add_token_types([kinds.get(each, gguf.TokenType.NORMAL) for each in range(count)])
    writer.add_bos_token_id(token(STOP))
    writer.add_eos_token_id(token(STOP))
    writer.add_add_bos_token(False)
    for key, value in (numbers or {}).items():
        writer.add_float32(key, value)
    if template:
        writer.add_chat_template(template)
    logits = np.zeros((count, width), np.float32)
    logits[token(STOP)] = 5
    for before, later in SCRIPT.items():
        logits[list(map(token, later)), token(before)] = 100 - 20 * np.arange(len(later))
    tensors = {"token_embd": np.eye(count, width), "output": logits / np.sqrt(width)}
    tensors |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), np.ones(width))
    tensors |= {f"blk.0.attn_{name}": np.zeros((width, width)) for name in ("q", "k", "v", "output")}
    tensors |= {f"blk.0.ffn_{name}": np.zeros((32, width)) for name in ("gate", "up")}
    for name, values in (tensors | {"blk.0.ffn_down": np.zeros((width, 32))}).items():
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load(engine, path):
    """Loads the model once with each template, under that template's name."""
    for name, template in TEMPLATES.items():
        engine.ask(LoadModel(str(path), ModelOptions(2048, threads=1, chat_template=template), name))
