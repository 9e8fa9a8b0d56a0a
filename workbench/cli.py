"""`pie-workbench`: reads the command line, then opens the window or carries out a command."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from engine.protocol.commands import LoadModel
from engine.protocol.values import (
    MAX_GPU_LAYERS,
    MAX_KV_TOKENS,
    MAX_SEED,
    MAX_THREADS,
    STARTER_MODEL,
    LoraFile,
    ModelOptions,
)

_DEFAULTS = ModelOptions()


def _whole_number(low: int, high: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not re.fullmatch(r"\d{1,20}", text) or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be a whole number from {low} to {high}, not {text!r}")
        return int(text)

    return convert


def _named(text: str) -> tuple[str | None, str]:
    match = re.fullmatch(r"([\w.-]+)=(.+)", text)
    return (match[1], match[2]) if match else (None, text)


class _AddLora(argparse.Action):
    def __call__(self, _: object, options: argparse.Namespace, text: Any, __: object = None) -> None:
        name, path = _named(text)
        file = LoraFile.at(path)
        options.lora = [
            *options.lora,
            (max(len(options.model) - 1, 0), replace(file, name=name or file.name)),
        ]


def _add_engine_options(parser: argparse.ArgumentParser, default_model: str) -> None:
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
        type=_whole_number(1, MAX_KV_TOKENS),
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
        type=_whole_number(1, MAX_THREADS),
        metavar="N",
        help="CPU threads (default: one per core)",
    )
    group.add_argument(
        "--gpu-layers",
        type=_whole_number(0, MAX_GPU_LAYERS),
        metavar="N",
        help="layers on the GPU (default: as many as fit)",
    )


def _model_options(options: argparse.Namespace, model: int | None = 0) -> ModelOptions:
    """For the model of that index."""
    loras = tuple(file for owner, file in options.lora if owner == model)
    return ModelOptions(options.kv_tokens, options.kv_type, options.threads, options.gpu_layers, loras=loras)


def _loads(options: argparse.Namespace, default: Sequence[str] = ()) -> list[LoadModel]:
    named = map(_named, options.model or default)
    return [LoadModel(source, _model_options(options, n), alias) for n, (alias, source) in enumerate(named)]


def _run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="pie-workbench run",
        usage="%(prog)s PROGRAM [options] [-- ARGS]",
        description="Run an inferlet. Its output, messages and return value go to stdout; lines on stdin "
        "feed receive(). ARGS are the parameters of its main(), which `-- --help` lists, or a component's arguments.",
        epilog="Exit status: 0 on success, 1 if the inferlet failed, 2 if the call or the model was wrong.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "program", metavar="PROGRAM", help="a .py file, a .wasm component or an example's name"
    )
    parser.add_argument("--seed", type=_whole_number(0, MAX_SEED), metavar="N", help="default: a random one")
    parser.add_argument("--json", action="store_true", help="print the event stream, one JSON object a line")
    parser.add_argument(
        "--record", type=Path, metavar="FILE", help="keep the run as a recording, for the window"
    )
    parser.add_argument(
        "--blob",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="send a file to the inferlet as a blob; repeat for more",
    )
    parser.add_argument(
        "--save-blobs", type=Path, metavar="DIR", help="save the blobs that the inferlet sends"
    )
    _add_engine_options(parser, STARTER_MODEL)
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options, extra = parser.parse_known_args(arguments[:split])
    if extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)} (an inferlet's own arguments go after --)")

    from workbench.headless import run

    loads = _loads(options, [STARTER_MODEL])
    return run(
        options.program,
        arguments[split + 1 :],
        loads,
        options.seed,
        options.json,
        options.blob,
        options.save_blobs,
        options.record,
    )


def _models(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="pie-workbench models",
        description="Manage the models on this machine. M is a GGUF file, a Hugging Face folder or owner/repo[:QUANT].",
        allow_abbrev=False,
    )
    parser.set_defaults(argument="")
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    for action, argument, text in (
        ("list", None, "show our models, Hugging Face's, LM Studio's, Ollama's and those in added folders"),
        ("pull", "M", "download and convert M, and print the path of its GGUF file"),
        ("remove", "M", "delete what Pie Workbench downloaded and converted for M, and nothing else"),
        ("folders", None, "show the folders in which models are looked for"),
        ("add-folder", "DIR", "look for models in DIR too"),
        ("drop-folder", "DIR", "stop looking in DIR; its files stay"),
    ):
        command = actions.add_parser(action, help=text, description=text)
        if argument:
            command.add_argument("argument", metavar=argument)
    options = parser.parse_args(arguments)

    from workbench.headless.models import manage

    return manage(options.action, options.argument)


def _doctor(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="pie-workbench doctor",
        description="Check the installation, run a few tokens, and give the fix for each problem.",
        epilog="Exit status: 0 if all is well, 1 if there is a problem.",
        allow_abbrev=False,
    )
    _add_engine_options(parser, "a small one that is on this machine")
    parser.set_defaults(kv_tokens=256)
    options = parser.parse_args(arguments)

    from workbench.headless.doctor import doctor

    return doctor(_loads(options), _model_options(options))


def _window(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="pie-workbench",
        usage="%(prog)s [FILE...] [options]\n"
        "       %(prog)s run PROGRAM [options] [-- ARGS]\n"
        "       %(prog)s models list | pull M | remove M\n"
        "       %(prog)s doctor",
        description="Open the window. The commands need none, and each has a --help of its own.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "files", nargs="*", metavar="FILE", help="an inferlet, a model or a recording to open"
    )
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {metadata.version('pie-workbench')}"
    )
    _add_engine_options(parser, "the last one used")
    options = parser.parse_intermixed_args(arguments)
    if options.lora and not options.model:
        parser.error("--lora needs a --model; the model manager keeps LoRAs for the last one used")

    from workbench import display

    if problem := display.prepare():
        print(f"pie-workbench: {problem}", file=sys.stderr)
        return 2

    from workbench.ui.app import run_window

    model_options = _model_options(options, None)
    given = {word[2:].split("=")[0].replace("-", "_") for word in arguments if word.startswith("--")}
    return run_window(options.files, _loads(options), model_options, given)


def main() -> int:
    arguments = sys.argv[1:]
    try:
        command = {"run": _run, "models": _models, "doctor": _doctor}.get(arguments[0]) if arguments else None
        return command(arguments[1:]) if command else _window(arguments)
    except KeyboardInterrupt:
        return 130
