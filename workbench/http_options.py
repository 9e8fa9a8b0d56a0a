"""Defines and reads `--program` and `--allow-origin`, which `serve` and a listening window share."""

import argparse
import re
from pathlib import Path

from engine.protocol.source import decode_source
from engine.protocol.wasm import check_component, is_wasm
from workbench.client.programs import find_program, read_source
from workbench.options import aliased

_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_ORIGIN = re.compile(r"([a-z][a-z\d+.-]*)://(\[[\da-f:]+\]|[\w.-]+)(?::(\d{1,5}))?/?", re.ASCII)
_USUAL_PORTS = {"http": 80, "https": 443}


def origin(text: str) -> str:
    """Returns an origin as browsers spell it. Raises ArgumentTypeError."""
    if (plain := text.strip().lower()) == "null":  # A page from a file sends this.
        return plain
    if not (match := _ORIGIN.fullmatch(plain)) or int(match[3] or 0) > 65535:
        example = "such as http://localhost:3000, with no path or wildcard"
        raise argparse.ArgumentTypeError(f"must be a page's origin, {example}, not {text!r}")
    scheme, host, port = match.groups()
    usual = port is None or int(port) == _USUAL_PORTS.get(scheme)
    return f"{scheme}://{host}" if usual else f"{scheme}://{host}:{int(port)}"


def named_program(text: str) -> tuple[str, Path]:
    """Parses `NAME=FILE`, and checks that the file can be a program. Raises ArgumentTypeError."""
    name, _, place = (part.strip() for part in text.partition("="))
    if not (_NAME.fullmatch(name) and place):
        rule = "with a name of up to 128 letters, digits and ._:/-"
        raise argparse.ArgumentTypeError(f"must be NAME=FILE, {rule}, not {text!r}")
    try:
        path = find_program(place).absolute()
        if not path.is_file():
            raise ValueError("it is not a regular file")
        source = read_source(path)
        if is_wasm(path.name, source):
            check_component(source)
        elif not decode_source(source)[0].strip():
            raise ValueError("it is empty")
    except FileNotFoundError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    except (OSError, ValueError, RuntimeError) as error:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise argparse.ArgumentTypeError(f"cannot use {place[:200]!r}: {reason}") from None
    return name, path


def add_http_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("OpenAI's and Anthropic's clients").add_argument
    text = "list a chat program, a file or an example, as the model NAME; repeat for more"
    add("--program", action="append", default=[], type=named_program, metavar="NAME=FILE", help=text)
    text = "let the web pages of this origin in, such as http://localhost:3000; repeat for more"
    add("--allow-origin", action="append", default=[], type=origin, metavar="ORIGIN", help=text)


def programs(parser: argparse.ArgumentParser, options: argparse.Namespace) -> dict[str, Path]:
    taken = {aliased(model)[0] for model in options.model}
    for name, _ in options.program:
        if name in taken:
            parser.error(f"argument --program: another program or a model has the name {name!r}")
        taken.add(name)
    return dict(options.program)
