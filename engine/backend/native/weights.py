"""A GGUF model in memory: its shape and its vocabulary."""

import ctypes
import os
import re
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import llama_cpp.llama_cpp as llama

from engine.backend.native import devices, ggml
from engine.backend.native.vocabulary import Vocabulary
from engine.protocol.crashes import LIBRARY_ERROR
from engine.protocol.errors import EngineError, Mismatch
from engine.protocol.recommended import read_recommended
from engine.protocol.values import Mends
from engine.scheduler.work import Floats

_LOG_ERROR = 4
_TEMPLATE = "tokenizer.chat_template"  # It is too long for an override, and llama.cpp does not need it.
_MISMATCH = re.compile(r"missing tensor|not found|wrong (number of tensors|shape|type|array length)")
_IGNORED_WINDOWS = "llama", "phi3"  # llama.cpp ignores the windows of these, and transformers does not.
# Without M-RoPE, llama.cpp aborts if one of these gets a vector as its input, or it takes that for an image.
_ONLY_TOKENS = "glm4", "glm4moe", "graniteswitch", "cogvlm", "limite"
_FIRST_PART = re.compile(r"00001(?=-of-(\d{5})\.gguf$)")
_errors: deque[str] = deque(maxlen=8)


@llama.llama_log_callback  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _: Any) -> None:
    if level == _LOG_ERROR:
        _errors.append(text.decode(errors="replace").strip())
        print(LIBRARY_ERROR + _errors[-1], file=sys.stderr, flush=True)  # llama.cpp may be about to abort


llama.llama_log_set(_log, ctypes.c_void_p())
llama.llama_backend_init()


class OutOfMemory(EngineError):
    pass


def take_error() -> str:
    """llama.cpp's first complaint since the last call, without the name of the function that made it."""
    text = _errors[0].split(": ", 1)[-1] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return text.removeprefix("error loading model: ")


def failure(what: str, reason: str) -> EngineError:
    return (OutOfMemory if "alloc" in reason else EngineError)(f"{what}: {reason}")


def _overrides(mends: Mends) -> Any:
    """Returns llama.cpp's list of replaced metadata. An entry of zeros ends it."""
    entries = (llama.llama_model_kv_override * (len(mends) + 1))()
    for entry, (key, value) in zip(entries, mends.items(), strict=False):
        entry.key = key.encode()
        if isinstance(value, bool):
            entry.tag, entry.value.val_bool = llama.LLAMA_KV_OVERRIDE_TYPE_BOOL, value
        elif isinstance(value, str):
            entry.tag, entry.value.val_str = llama.LLAMA_KV_OVERRIDE_TYPE_STR, value.encode()
        else:
            entry.tag, entry.value.val_f64 = llama.LLAMA_KV_OVERRIDE_TYPE_FLOAT, value
    return entries


def _open(
    path: Path,
    gpu_layers: int,
    places: Sequence[devices.Device],
    extra_buffers: bool,
    on_progress: Callable[[float], bool],
    mends: Mends,
) -> Any:
    _errors.clear()
    options = llama.llama_model_default_params()
    options.n_gpu_layers = gpu_layers
    options.use_extra_bufts = extra_buffers
    options.kv_overrides = _overrides({key: value for key, value in mends.items() if key != _TEMPLATE})
    options.devices = ctypes.cast(devices.handles(places), ctypes.c_void_p)
    options.progress_callback = llama.llama_progress_callback(lambda fraction, _: on_progress(fraction))
    handle = llama.llama_model_load_from_file(os.fsencode(path), options)
    if handle:
        return handle
    reason = take_error()
    if not ggml.tensor_sizes(os.fsencode(path)):
        raise EngineError(f"{path} is truncated or damaged ({reason}). Download it again.")
    if "not within the file bounds" in reason:
        raise EngineError(f"{path} is truncated: its weights end early. Download it again.")
    if _MISMATCH.search(reason):
        raise Mismatch(f"Cannot load {path}: {reason}")
    raise failure(f"Cannot load {path}", reason)


class Weights(Vocabulary):
    """Freed with its last reference, so a tokenizer call on another thread can never outlive it."""

    def __init__(
        self,
        path: Path,
        gpu_layers: int | None = None,
        on_progress: Callable[[float], bool] = lambda _: True,
        places: Sequence[devices.Device] | None = None,
        extra_buffers: bool = True,
        mends: Mends | None = None,
    ) -> None:
        """`on_progress` gets the fraction loaded, and returns False to give up.

        With `extra_buffers`, ggml repacks the CPU's weights for its fastest kernels, such as those for AMX.
        """
        self.places = places = devices.find() if places is None else places
        self.traits = devices.traits_of(places)
        self.on_own_gpu = bool(places) and places[0] in devices.find()
        self._mends = mends or {}
        self.handle = _open(
            path, -1 if gpu_layers is None else gpu_layers, places, extra_buffers, on_progress, self._mends
        )
        weakref.finalize(self, llama.llama_model_free, self.handle).atexit = False
        super().__init__(self.handle, path)
        self.architecture = self._metadata("general.architecture")
        self.device = ", ".join(dict.fromkeys(place.name for place in places)) or "CPU"
        if places and gpu_layers and gpu_layers < (layers := int(self._setting("block_count")) + 1):
            self.device += f", {gpu_layers} of {layers} layers"
        self.trained_context = llama.llama_model_n_ctx_train(self.handle)
        self.has_rope = llama.llama_model_rope_type(self.handle) != llama.LLAMA_ROPE_TYPE_NONE
        self.rotates_neighbours = llama.llama_model_rope_type(self.handle) == llama.LLAMA_ROPE_TYPE_NORM
        has_axes = llama.llama_model_rope_type(self.handle) == llama.LLAMA_ROPE_TYPE_MROPE
        self.takes_vectors = has_axes or self.architecture not in _ONLY_TOKENS
        self.is_hybrid = bool(llama.llama_model_is_hybrid(self.handle))
        self.layers = llama.llama_model_n_layer(self.handle)
        self.input_size = llama.llama_model_n_embd_inp(self.handle)
        self.window = max(llama.llama_model_n_swa(self.handle), 0)  # The graph may have no use for it.
        stated = self._setting("attention.sliding_window") if self.architecture in _IGNORED_WINDOWS else 0
        self.ignored_window = min(int(stated or 0), 2**31 - 1)  # We apply this one to all layers.
        # llama.cpp always truncates, and other converters omit the setting. The published gpt-oss models do not.
        usual = "false" if self.architecture == "gpt-oss" else "true"
        self.truncates_yarn = (self._metadata("workbench.truncates_yarn") or usual) == "true"
        self.query_factor = float(self._metadata("workbench.query_factor") or 1)  # that we folded into Q
        scales = (name for name in ggml.tensor_sizes(os.fsencode(path)) if name.startswith("blk."))
        self.is_rescaled = bool(self._metadata("prism.hadamard.version")) or any(
            name.endswith(("attn_q.scale", "attn_output.scale", "ffn_up.scale", "ssm_out.scale"))
            for name in scales
        )
        self.license = self._metadata("general.license")
        self.version = self._metadata("general.version")
        self.recommended = read_recommended(self._metadata)

    @property
    def description(self) -> str:
        buffer = ctypes.create_string_buffer(256)
        llama.llama_model_desc(self.handle, buffer, len(buffer))
        architecture, _, precision = buffer.value.decode(errors="replace").split(
            " ", 2
        )  # its size is a guess
        count = llama.llama_model_n_params(self.handle)
        size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M"
        return f"{architecture} {size}, {precision.removeprefix('all ')}"

    @property
    def unpageable(self) -> str | None:
        """What kind of model this is, if it is one that pages cannot serve."""
        if llama.llama_model_is_recurrent(self.handle):
            return "a purely recurrent model"
        if llama.llama_model_is_diffusion(self.handle):
            return "a diffusion model"
        if llama.llama_model_has_encoder(self.handle) or self._setting("attention.causal") == "false":
            return "an encoder model"
        # With more than one sequence, llama.cpp builds MiniMax M3's graph without its indexer.
        if int(self._setting("attention.indexer.top_k") or 0):
            return "a model with sparse attention"
        return None

    def rope_factors(self) -> tuple[Floats, Floats]:
        """Returns LongRoPE's short and long factors. A graph holds only one of them, so the file is read."""
        split, path = _FIRST_PART.search(str(self.path)), str(self.path)
        parts = [_FIRST_PART.sub(f"{part + 1:05}", path) for part in range(int(split[1]) if split else 1)]

        def read(name: str) -> Floats:
            for part in parts:
                if (values := ggml.stored_floats(os.fsencode(part), name)) is not None:
                    return values
            raise EngineError(f"{self.path.name} uses LongRoPE, but lacks the tensor {name}.")

        return read("rope_factors_short.weight"), read("rope_factors_long.weight")

    def _metadata(self, key: str) -> str:
        return str(self._mends[key]) if key in self._mends else super()._metadata(key)

    def _setting(self, key: str) -> str:
        return self._metadata(f"{self.architecture}.{key}")
