"""Defines and reads the groups of options that several commands share."""

import argparse
import codecs
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from engine.protocol.commands import LoadModel
from engine.protocol.errors import EngineError
from engine.protocol.hub_names import usual_name
from engine.protocol.values import MAX_GPU_LAYERS, MAX_KV_TOKENS, MAX_THREADS, LoraFile, ModelOptions
from workbench.client.settings import Axis, parse_sweep
from workbench.remote.addresses import Target

TOKEN_VARIABLE = "PIE_WORKBENCH_TOKEN"  # A token is not an option, because other users could read that.
MAX_TOOL_SECONDS = 86_400
MODEL_KINDS = "a GGUF file, a Hugging Face folder, owner/repo[:QUANT] or a URL on Hugging Face"
_DEFAULTS = ModelOptions()


def whole_number(low: int, high: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not re.fullmatch(r"\d{1,20}", text) or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be a whole number from {low} to {high}, not {text!r}")
        return int(text)

    return convert


def add_number(add: Callable[..., object], flag: str, low: int, high: int, text: str, **more: Any) -> None:
    """Adds an option that takes a whole number. `add` is the `add_argument` of a parser or a group."""
    add(flag, type=whole_number(low, high), help=text, **{"metavar": "N", **more})


def seconds(text: str) -> float:
    if not re.fullmatch(r"\d{0,6}\.?\d{1,6}", text) or not 0 < float(text) <= MAX_TOOL_SECONDS:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most {MAX_TOOL_SECONDS:,}, not {text!r}")
    return float(text)


def sweep(text: str) -> Axis:
    try:
        return parse_sweep(text)
    except EngineError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def read_template(place: str | os.PathLike[str]) -> str:
    """Returns the chat template in a file. Raises EngineError."""
    try:
        data = Path(place).expanduser().read_bytes()
        text = data.decode(
            "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
        )
    except (OSError, ValueError, RuntimeError) as error:
        reason = (
            "it is not UTF-8 text" if isinstance(error, UnicodeError) else getattr(error, "strerror", error)
        )
        raise EngineError(
            f"Cannot read the chat template file {os.fspath(place)[:200]!r}: {reason}."
        ) from None
    if not text.strip():
        raise EngineError(f"The chat template file {os.fspath(place)!r} is empty.")
    return text.replace("\r\n", "\n")


def _template(text: str) -> str:
    try:
        return read_template(text)
    except EngineError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def aliased(text: str) -> tuple[str | None, str]:
    match = re.fullmatch(r"([\w.-]+)=(.+)", text)
    return (match[1], match[2]) if match else (None, text)


def named_lora(name: str | None, path: str) -> LoraFile:
    file = LoraFile.at(path)
    return replace(file, name=name or file.name)


class _AddLora(argparse.Action):
    def __call__(self, _: object, options: argparse.Namespace, text: Any, __: object = None) -> None:
        options.lora = [*options.lora, (max(len(options.model) - 1, 0), named_lora(*aliased(text)))]


def add_engine_options(parser: argparse.ArgumentParser, default_model: str) -> None:
    add = parser.add_argument_group("engine").add_argument
    text = f"{MODEL_KINDS}; repeat for more (default: {default_model})"
    add("--model", action="append", default=[], metavar="[ALIAS=]M", help=text)
    text = "a PEFT folder or a GGUF LoRA, for the --model before it or else the first; repeat for more"
    add("--lora", action=_AddLora, default=[], metavar="[NAME=]PATH", help=text)
    text = "tokens that the KV pool holds (default: by the model's context and the free memory)"
    add_number(add, "--kv-tokens", 1, MAX_KV_TOKENS, text)
    text = "precision of the KV pool (default: %(default)s)"
    add("--kv-type", type=str.lower, choices=["f16", "f32", "q8_0"], default=_DEFAULTS.kv_type, help=text)
    add_number(add, "--threads", 1, MAX_THREADS, "CPU threads (default: one per core)")
    add_number(add, "--gpu-layers", 0, MAX_GPU_LAYERS, "layers on the GPU (default: as many as fit)")
    add(
        "--chat-template",
        type=_template,
        metavar="FILE",
        help="a Jinja chat template (default: the model's own)",
    )


def model_options(options: argparse.Namespace, model: int | None = 0) -> ModelOptions:
    """Returns the options for the `--model` with that index. With None, they include no LoRAs."""
    loras = tuple(file for owner, file in options.lora if owner == model)
    return ModelOptions(
        options.kv_tokens, options.kv_type, options.threads, options.gpu_layers, options.chat_template, loras
    )


def loads(options: argparse.Namespace, default: Sequence[str] = ()) -> list[LoadModel]:
    named = map(aliased, options.model or default)
    return [
        LoadModel(usual_name(source), model_options(options, n), alias)
        for n, (alias, source) in enumerate(named)
    ]


def port(text: str) -> int:
    return whole_number(0, 65535)(text)


def host_and_port(text: str) -> tuple[str, int]:
    """Parses `[HOST:]PORT`. A host that is left out becomes ""."""
    host, _, number = text.strip().rpartition(":")
    return host.strip("[]"), port(number)


def workers(text: str) -> list[str]:
    listed = [each.strip() for each in text.split(",")]
    if not all(":" in each and host_and_port(each)[0] for each in listed) or len(set(listed)) < len(listed):
        raise argparse.ArgumentTypeError(f"must be different HOST:PORT, with commas between, not {text!r}")
    return listed


def add_connection_options(parser: argparse.ArgumentParser) -> None:
    text = f"A token for the login is taken from {TOKEN_VARIABLE}."
    group = parser.add_argument_group("a remote engine", text)
    group.add_argument("--connect", metavar="URL", help="use the engine and the models of a server")
    group.add_argument("--user", metavar="NAME", help="default: the name of this account")
    group.add_argument("--key", type=Path, metavar="FILE", help="the user's private key")
    group.add_argument("--ca", type=Path, metavar="FILE", help="a certificate to trust for wss://")


def target(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Target | None:
    if options.connect is None:
        if options.user or options.key or options.ca:
            parser.error("--user, --key and --ca need --connect")
        return None
    if options.model or model_options(options) != _DEFAULTS:
        parser.error("with --connect, the models and their options are the server's")
    token = None if options.key else os.environ.get(TOKEN_VARIABLE, "").strip() or None
    return Target(options.connect, options.user, options.key, token, options.ca)
