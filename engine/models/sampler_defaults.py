"""Writes the sampler defaults of a `generation_config.json` as GGUF metadata, for both converters."""

from collections.abc import Mapping

import gguf

from engine.protocol.recommended import DEFAULTS, GGUF_PREFIX, sensible


def write_sampler_defaults(writer: gguf.GGUFWriter, generation: Mapping[str, object]) -> None:
    """Replaces any that the writer has, because llama.cpp's converter copies them unchecked."""
    written = writer.kv_data[0]
    for key in [key for key in written if key.startswith(GGUF_PREFIX)]:
        del written[key]
    for name, value in sensible(generation).items():
        key = GGUF_PREFIX + DEFAULTS[name].key
        if isinstance(value, int):
            writer.add_int32(key, value)
        else:
            writer.add_float32(key, value)
