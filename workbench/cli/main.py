"""`pie-workbench`: reads the command line, then opens the window or carries out a command."""

import argparse
import gc
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from engine.protocol.errors import EngineError
from engine.protocol.values import MAX_SEED, MAX_THREADS, STARTER_MODEL
from workbench import http_options
from workbench import options as shared
from workbench.options import add_engine_options, add_number
from workbench.remote.addresses import DEFAULT_PORT, LOOPBACK, Address


def _parser(command: str, description: str, **more: Any) -> argparse.ArgumentParser:
    name = f"pie-workbench {command}".strip()
    return argparse.ArgumentParser(name, description=description, allow_abbrev=False, **more)


def _run(arguments: list[str]) -> int:
    parser = _parser(
        "run",
        "Run an inferlet. Its output, messages and return value go to stdout; lines on stdin feed receive(). "
        "ARGS are the parameters of its main(), which `-- --help` lists, or a component's arguments.",
        usage="%(prog)s PROGRAM [options] [-- ARGS]",
        epilog="Exit status: 0 on success, 1 if the inferlet or a setting failed, 2 if the call or the model was wrong.",
    )
    add = parser.add_argument
    add("program", metavar="PROGRAM", help="a .py file, a .wasm component or an example's name")
    add_number(add, "--seed", 0, MAX_SEED, "default: a random one")
    add("--json", action="store_true", help="print the event stream, one JSON object a line")
    add("--record", type=Path, metavar="FILE", help="keep the run as a recording, for the window")
    text = "a summary has no tokens, passes, pages or tapes, and stays small (default: full)"
    add("--record-level", type=str.lower, choices=["summary", "full"], help=text)
    add("--output", type=Path, metavar="FILE", help="write the rows to a .csv or .jsonl, and not to stderr")
    add("--overwrite", action="store_true", help="let --output replace a file")
    text = "run once for each value of a parameter, or each row of a table; repeat for the cross product"
    add("--sweep", action="append", default=[], type=shared.sweep, metavar="NAME=A,B,...|TABLE", help=text)
    add(
        "--resume",
        action="store_true",
        help="go on with an interrupted sweep, and keep its finished settings",
    )
    add("--tools", metavar="FILE", help="a Python file whose functions the inferlet may call, or `example`")
    add("--tool-timeout", type=shared.seconds, metavar="SECONDS", help="for each call (default: 60)")
    text = "send a file to the inferlet as a blob; repeat for more"
    add("--blob", action="append", default=[], type=Path, metavar="FILE", help=text)
    add("--save-blobs", type=Path, metavar="DIR", help="save the blobs that the inferlet sends")
    add_engine_options(parser, STARTER_MODEL)
    shared.add_connection_options(parser)
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options, extra = parser.parse_known_args(arguments[:split])
    if extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)} (an inferlet's own arguments go after --)")

    if options.overwrite and not options.output:
        parser.error("--overwrite needs --output")
    if options.resume and not options.sweep:
        parser.error("--resume needs --sweep")
    if options.record_level and not options.record:
        parser.error("--record-level needs --record")
    if options.tool_timeout and not options.tools:
        parser.error("--tool-timeout needs --tools")
    server = shared.target(parser, options)

    from workbench.cli.run import run

    loads = [] if server else shared.loads(options, [STARTER_MODEL])
    return run(options, arguments[split + 1 :], server, loads)


def _models(arguments: list[str]) -> int:
    parser = _parser("models", f"Find and manage models. M is {shared.MODEL_KINDS}.")
    parser.set_defaults(argument="")
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    for action, argument, text in (
        ("list", None, "show our models, Hugging Face's, LM Studio's, Ollama's and those in added folders"),
        ("search", "WORDS", "search Hugging Face for language models"),
        ("files", "REPO", "show a repository's models, and whether each fits and loads"),
        ("pull", "M", "download and convert M, and print the path of its GGUF file"),
        ("remove", "M", "delete what Pie Workbench downloaded and converted for M, and nothing else"),
        ("folders", None, "show the folders in which models are looked for"),
        ("add-folder", "DIR", "look for models in DIR too"),
        ("drop-folder", "DIR", "stop looking in DIR; its files stay"),
    ):
        command = actions.add_parser(action, help=text, description=text)
        if argument:
            command.add_argument("argument", metavar=argument, nargs="+" if argument == "WORDS" else 1)
    options = parser.parse_args(arguments)

    from workbench.cli.models import manage

    return manage(options.action, " ".join(options.argument))


def _doctor(arguments: list[str]) -> int:
    text = "Check the installation, run a few tokens, and give the fix for each problem."
    parser = _parser("doctor", text, epilog="Exit status: 0 if all is well, 1 if there is a problem.")
    add_engine_options(parser, "a small one that is on this machine")
    parser.set_defaults(kv_tokens=256)
    options = parser.parse_args(arguments)

    from workbench.cli.doctor import doctor

    return doctor(shared.loads(options), shared.model_options(options))


def _desktop_entry(arguments: list[str]) -> int:
    text = "Add this installation to your desktop's menu of applications, on Linux."
    parser = _parser("desktop-entry", text)
    parser.add_argument("--remove", action="store_true", help="take it out again")
    options = parser.parse_args(arguments)

    from workbench import desktop

    try:
        print(f"Removed {desktop.remove()}" if options.remove else f"Wrote {desktop.add()}")
    except EngineError as error:
        parser.exit(2, f"pie-workbench: {error}\n")
    return 0


def _serve(arguments: list[str]) -> int:
    parser = _parser(
        "serve",
        "Serve an engine to OpenAI's, Anthropic's and Pie's clients, to windows and to `run --connect`.",
    )
    add = parser.add_argument
    text = "any but loopback requires logins (default: %(default)s)"
    add("--host", default=LOOPBACK, metavar="H", help=text)
    text = "0 takes a free one (default: %(default)s)"
    add("--port", type=shared.port, default=DEFAULT_PORT, metavar="P", help=text)
    add("--auth", action="store_true", help="require logins on loopback too; see `pie-workbench users`")
    add(
        "--tls-cert",
        type=Path,
        metavar="FILE",
        help="serve wss:// and https:// with this certificate chain, in PEM",
    )
    add("--tls-key", type=Path, metavar="FILE", help="its key, if that is not in the same file")
    for name in ("connections", "runs"):
        text = "at once; half of that for one client (default: %(default)s)"
        add_number(add, f"--max-{name}", 2, 16384, text, default=512)
    text = "spread the first model over workers"
    add("--rpc", type=shared.workers, default=[], metavar="HOST:PORT,...", help=text)
    text = "after which a silent worker counts as lost (default: %(default)s)"
    add_number(add, "--rpc-timeout", 1, 86400, text, default=120, metavar="SECONDS")
    add(
        "--record",
        action="store_true",
        help="keep each request, with its prompt, as a recording for the window",
    )
    text = "past it, the oldest of those are deleted (default: 1024)"
    add_number(add, "--record-budget", 1, 1_000_000, text, metavar="MB")
    http_options.add_http_options(parser)
    add_engine_options(parser, STARTER_MODEL)
    options = parser.parse_args(arguments)
    if options.tls_key and not options.tls_cert:
        parser.error("--tls-key needs --tls-cert")
    if options.record_budget and not options.record:
        parser.error("--record-budget needs --record")
    if options.rpc and options.gpu_layers == 0:
        parser.error("with --gpu-layers 0, the workers of --rpc would get nothing")
    programs, origins = http_options.programs(parser, options), tuple(options.allow_origin)

    from workbench.cli.serve import serve
    from workbench.server.limits import Limits

    address = Address(options.host, options.port, options.auth, options.tls_cert, options.tls_key, origins)
    limits = Limits(options.max_connections, options.max_runs)
    loads, budget = shared.loads(options, [STARTER_MODEL]), (options.record_budget or 1024) * 10**6
    return serve(address, limits, loads, options.rpc, options.rpc_timeout, programs, budget * options.record)


def _worker(arguments: list[str]) -> int:
    parser = _parser(
        "worker",
        "Lend this machine's GPUs, or else its CPU, to one `serve --rpc`. "
        "The protocol has no authentication, so reach it through a tunnel.",
    )
    add = parser.add_argument
    add("--host", default=LOOPBACK, metavar="H", help="default: %(default)s")
    add_number(add, "--port", 1, 65535, "default: %(default)s", default=50052, metavar="P")
    add_number(add, "--threads", 1, MAX_THREADS, "default: one per core")
    options = parser.parse_args(arguments)

    from workbench.cli.serve import worker

    return worker(options.host, options.port, options.threads)


def _users(arguments: list[str]) -> int:
    parser = _parser("users", "Manage who may log in to this account's servers. Changes hold at once.")
    parser.set_defaults(name="", key=[], admin=False, days=0)
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    actions.add_parser("list", help="show the users")
    add = actions.add_parser("add", help="add a user, or give one more keys or rights")
    remove = actions.add_parser("remove", help="remove a user, with all keys and tokens")
    token = actions.add_parser("token", help="print a token, which is a user's login and API key")
    for each in (add, remove, token):
        each.add_argument("name", metavar="NAME")
    text = "a public key; repeat for more"
    add.add_argument("--key", type=Path, action="append", default=[], metavar="FILE", help=text)
    add.add_argument("--admin", action="store_true", help="may manage models, read paths and see all runs")
    add_number(token.add_argument, "--days", 1, 3650, "default: %(default)s", default=30)
    options = parser.parse_args(arguments)

    from workbench.cli.serve import manage_users

    return manage_users(options.action, options.name, options.key, options.admin, options.days)


def _window(arguments: list[str]) -> int:
    parser = _parser(
        "",
        "Open the window. The commands need none, and each has a --help of its own.",
        usage="%(prog)s [FILE...] [options]\n"
        "       %(prog)s run PROGRAM [options] [-- ARGS]\n"
        "       %(prog)s serve [options] | worker [options] | users ACTION\n"
        "       %(prog)s models list | search WORDS | files REPO | pull M | remove M\n"
        "       %(prog)s doctor | desktop-entry",
    )
    add = parser.add_argument
    add("files", nargs="*", metavar="FILE", help="an inferlet, a model or a recording to open")
    add("--version", action="version", version=f"%(prog)s {metadata.version('pie-workbench')}")
    add_engine_options(parser, "the last one used")
    shared.add_connection_options(parser)
    text = "let clients use the window's engine"
    add("--listen", type=shared.host_and_port, metavar="[HOST:]PORT", help=text)
    add("--auth", action="store_true", help="require them to log in, on loopback too")
    http_options.add_http_options(parser)
    options = parser.parse_intermixed_args(arguments)
    if options.lora and not options.model:
        parser.error("--lora needs a --model; the model manager keeps LoRAs for the last one used")
    target = shared.target(parser, options)
    if options.listen and target:
        parser.error("--listen is for the window's own engine, so it does not go with --connect")
    for name in ("auth", "program", "allow_origin"):
        if getattr(options, name) and not options.listen:
            parser.error(f"--{name.replace('_', '-')} needs --listen")
    programs, origins = http_options.programs(parser, options), tuple(options.allow_origin)
    host, port = options.listen or ("", 0)
    listen = options.listen and Address(host or LOOPBACK, port, options.auth, origins=origins)

    from workbench import display

    if problem := display.prepare():
        print(f"pie-workbench: {problem}", file=sys.stderr)
        return 2

    gc.disable()  # It stays off until the window is up, because nearly all objects made by then live on.
    from workbench.ui.shell.app import run_window

    model_options = shared.model_options(options, None)
    given = {word[2:].split("=")[0].replace("-", "_") for word in arguments if word.startswith("--")}
    return run_window(options.files, shared.loads(options), model_options, given, target or listen, programs)


_COMMANDS = {
    "run": _run,
    "serve": _serve,
    "worker": _worker,
    "users": _users,
    "models": _models,
    "doctor": _doctor,
    "desktop-entry": _desktop_entry,
}


def main() -> int:
    arguments = sys.argv[1:]
    try:
        command = _COMMANDS.get(arguments[0]) if arguments else None
        return command(arguments[1:]) if command else _window(arguments)
    except KeyboardInterrupt:
        return 130
