"""Supplies metadata that a GGUF file lacks, or spells in Ollama's way. The file itself is not changed."""

from engine.models.header import GgufHeader
from engine.models.ollama import ChatLayers
from engine.models.ollama_template import to_jinja
from engine.protocol.values import Mends

TEMPLATE = "tokenizer.chat_template"

_GEMMA3_EPSILON = "attention.layer_norm_rms_epsilon"
_GEMMA3_SCALED_CONTEXT = 131_072  # The models with this context scale their rope. The smaller ones do not.
# llama.cpp's names for settings that Ollama's converter names otherwise.
_RENAMED = {
    "rope.freq_base": "rope.global.freq_base",
    "rope.freq_base_swa": "rope.local.freq_base",
    "rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast",
    "rope.scaling.yarn_beta_slow": "rope.scaling.beta_slow",
    "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
    "attention.temperature_scale": "rope.scaling_beta",
}
_GEMMA3_CHAT = """\
{% set system = messages[0].content ~ '\\n\\n' if messages and messages[0].role == 'system' else '' %}
{{- bos_token -}}
{% for message in messages[1 if system else 0:] %}
  {% if message.role != loop.cycle('user', 'assistant') %}
    {{- raise_exception('the user and the assistant must take turns') -}}
  {% endif %}
  {{- '<start_of_turn>' ~ loop.cycle('user', 'model') ~ '\\n' -}}
  {{- (system if loop.first else '') ~ message.content | trim ~ '<end_of_turn>\\n' -}}
{% endfor %}
{{- '<start_of_turn>model\\n' if add_generation_prompt else '' -}}"""
_UNTRANSLATED = """\
{{ raise_exception("the model's file has no template, and Ollama's is of a kind that cannot be translated. \
Give the model a chat template in the model manager or with --chat-template, \
or use a GGUF file of it from Hugging Face") }}"""


def mends_for(header: GgufHeader, layers: ChatLayers) -> Mends:
    """Returns the values to load a model with in place of its file's. The header must be whole."""
    name, values = header.architecture, header.values
    by_ollama = name == "gemma3" and (
        header.setting(_GEMMA3_EPSILON) is None or "tokenizer.ggml.add_padding_token" in values
    )
    defaults = _gemma3_defaults(header) if by_ollama else {}
    for key, ollamas in _RENAMED.items():
        if isinstance(value := header.setting(ollamas), float):
            defaults[f"{name}.{key}"] = value
    if layers.template:
        defaults[TEMPLATE] = to_jinja(*layers) or defaults.get(TEMPLATE, _UNTRANSLATED)
    mends = {key: value for key, value in defaults.items() if key not in values}
    if header.names_no_splitter and (splitter := header.likely_splitter):
        mends["tokenizer.ggml.pre"] = splitter
    if (
        name == "gemma4"
        and values.get("tokenizer.ggml.model") == "llama"
        and "tokenizer.ggml.merges" in values
    ):
        mends["tokenizer.ggml.model"] = (
            "gemma4"  # It is no SentencePiece vocabulary, whatever Ollama calls it.
        )
    return mends


def _gemma3_defaults(header: GgufHeader) -> Mends:
    """Returns what all Gemma 3 models have in their configuration, and what Ollama therefore leaves out."""
    settings: Mends = {_GEMMA3_EPSILON: 1e-6, "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4}
    if header.number("context_length") >= _GEMMA3_SCALED_CONTEXT:
        settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    mends: Mends = {"tokenizer.ggml.add_space_prefix": False, TEMPLATE: _GEMMA3_CHAT}
    return mends | {f"gemma3.{key}": value for key, value in settings.items()}
