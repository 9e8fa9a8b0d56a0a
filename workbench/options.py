"""The groups of options that several commands share."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from engine.protocol.commands import LoadModel
from engine.protocol.errors import EngineError
from engine.protocol.values import MAX_GPU_LAYERS, MAX_KV_TOKENS, MAX_THREADS, LoraFile, ModelOptions
from workbench.client.settings import Axis, parse_sweep
from workbench.remote.places import Target

TOKEN_VARIABLE = "PIE_WORKBENCH_TOKEN"  # not an option, which other users could read
MAX_TOOL_SECONDS = 86_400
_DEFAULTS = ModelOptions()


def whole_number(low: int, high: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not re.fullmatch(r"\d{1,20}", text) or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be a whole number from {low} to {high}, not {text!r}")
        return int(text)

    return convert


def seconds(text: str) -> float:
    if not re.fullmatch(r"\d{0,6}\.?\d{1,6}", text) or not 0 < float(text) <= MAX_TOOL_SECONDS:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most {MAX_TOOL_SECONDS:,}, not {text!r}")
    return float(text)


def sweep(text: str) -> Axis:
    try:
        return parse_sweep(text)
    except EngineError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def aliased(text: str) -> tuple[str | None, str]:
    match = re.fullmatch(r"([\w.-]+)=(.+)", text)
    return (match[1], match[2]) if match else (None, text)


class _AddLora(argparse.Action):
    def __call__(self, _: object, options: argparse.Namespace, text: Any, __: object = None) -> None:
        name, path = aliased(text)
        file = LoraFile.at(path)
        options.lora = [
            *options.lora,
            (max(len(options.model) - 1, 0), replace(file, name=name or file.name)),
        ]


def add_engine_options(parser: argparse.ArgumentParser, default_model: str) -> None:
    group = parser.add_argument_group("engine")
    group.add_argument(
        "--model",
        action="append",
        default=[],
        metavar="[ALIAS=]M",
        help=f"a GGUF file, a Hugging Face folder or owner/repo[:QUANT]; repeat for more (default: {default_model})",
    )
    group.add_argument(
        "--lora",
        action=_AddLora,
        default=[],
        metavar="[NAME=]PATH",
        help="a PEFT folder or a GGUF LoRA, for the --model before it or else the first; repeat for more",
    )
    group.add_argument(
        "--kv-tokens",
        type=whole_number(1, MAX_KV_TOKENS),
        default=_DEFAULTS.kv_tokens,
        metavar="N",
        help="tokens that the KV pool holds (default: %(default)s)",
    )
    group.add_argument(
        "--kv-type",
        type=str.lower,
        choices=["f16", "f32", "q8_0"],
        default=_DEFAULTS.kv_type,
        help="precision of the KV pool (default: %(default)s)",
    )
    group.add_argument(
        "--threads",
        type=whole_number(1, MAX_THREADS),
        metavar="N",
        help="CPU threads (default: one per core)",
    )
    group.add_argument(
        "--gpu-layers",
        type=whole_number(0, MAX_GPU_LAYERS),
        metavar="N",
        help="layers on the GPU (default: as many as fit)",
    )


def model_options(options: argparse.Namespace, model: int | None = 0) -> ModelOptions:
    """For the model of that index."""
    loras = tuple(file for owner, file in options.lora if owner == model)
    return ModelOptions(options.kv_tokens, options.kv_type, options.threads, options.gpu_layers, loras=loras)


def loads(options: argparse.Namespace, default: Sequence[str] = ()) -> list[LoadModel]:
    named = map(aliased, options.model or default)
    return [LoadModel(source, model_options(options, n), alias) for n, (alias, source) in enumerate(named)]


def port(text: str) -> int:
    return whole_number(0, 65535)(text)


def host_and_port(text: str) -> tuple[str, int]:
    """The host may be left out."""
    host, _, number = text.strip().rpartition(":")
    return host.strip("[]"), port(number)


def workers(text: str) -> list[str]:
    listed = [each.strip() for each in text.split(",")]
    if not all(host_and_port(each)[0] for each in listed) or len(set(listed)) < len(listed):
        raise argparse.ArgumentTypeError(f"must be different HOST:PORT, with commas between, not {text!r}")
    return listed


def add_connection_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "a remote engine", f"A token for the login is taken from {TOKEN_VARIABLE}."
    )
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
