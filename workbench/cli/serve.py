"""Carries out the commands `serve`, `worker` and `users`."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from engine.protocol import events
from engine.protocol.commands import LoadModel
from engine.protocol.errors import EngineError, with_advice
from engine.protocol.values import ModelInfo
from workbench.cli.printer import Printer
from workbench.cli.run import WRONG_CALL
from workbench.recordings.requests import KEPT_REQUESTS
from workbench.remote import secret_files
from workbench.remote.addresses import Address
from workbench.server import log, users
from workbench.server.endpoint.programs import check_programs
from workbench.server.front import Front
from workbench.server.gateway import Gateway
from workbench.server.limits import Limits
from workbench.server.recording import RequestRecording
from workbench.server.supervisor import Supervisor
from workbench.state.spelling import counted


def _complain(error: EngineError) -> int:
    print(f"pie-workbench: {with_advice(error)}", file=sys.stderr)
    return WRONG_CALL


def serve(
    address: Address,
    limits: Limits,
    loads: list[LoadModel],
    workers: Sequence[str],
    patience: float,
    programs: Mapping[str, Path],
    record_budget: int = 0,
) -> int:
    """With a `record_budget`, in bytes, requests are recorded."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(logging.INFO)
    try:
        asyncio.run(_serve(address, limits, loads, workers, patience, programs, record_budget))
    except EngineError as error:
        return _complain(error)
    return 0


async def _serve(
    address: Address,
    limits: Limits,
    loads: list[LoadModel],
    workers: Sequence[str],
    patience: float,
    programs: Mapping[str, Path],
    record_budget: int,
) -> None:
    printer, gateway = Printer(), Gateway(limits)
    front = Front(gateway, address, programs)

    if recording := RequestRecording(record_budget) if record_budget else None:
        gateway.followers.append(recording)

    models: list[ModelInfo] = []

    def show(batch: list[events.Event]) -> None:
        if not front.is_open:
            printer.show_loading(batch)
            models.extend(event.model for event in batch if isinstance(event, events.ModelLoaded))

    supervisor = Supervisor(gateway, loads, workers, patience, show)

    async def work() -> None:
        await front.bind()
        await supervisor.start()
        await check_programs(gateway, programs)
        await supervisor.load_models()
        printer.close()
        await front.open()
        print(
            f"Serving on {front.url}\n"
            f"Base URL for OpenAI clients: {front.base_url}\n"
            f"Base URL for Anthropic clients: {front.base_url.removesuffix('/v1')}\n",
            end="",  # One write lets a script read the first line and close the pipe.
            flush=True,
        )
        for model in models:
            log.info("%s runs on: %s", model.name, model.device)
        login = "Clients must log in." if front.auth.locked else "Authentication is off."
        log.info("%s The administrator's secret is in %s", login, front.secret_path)
        if recording:
            rule = f"The newest {KEPT_REQUESTS:,} are kept, up to {record_budget // 10**6:,} MB."
            log.info("Requests are recorded, with their prompts, in %s. %s", recording.folder, rule)
        await supervisor.keep_running()

    task, loop = asyncio.create_task(work()), asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(task.cancel))
    try:
        await asyncio.wait([task])
    finally:
        printer.close()
        await front.close("The server is shutting down.")
        await asyncio.to_thread(supervisor.close)
        if recording:
            await asyncio.to_thread(recording.recorder.close)
    if not task.cancelled():
        task.result()


def worker(host: str, port: int, threads: int | None) -> int:
    try:
        address = socket.gethostbyname(host)  # llama.cpp listens only on IPv4.
        with socket.socket() as probe:  # llama.cpp would not say why it cannot listen.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # llama.cpp sets this too.
            probe.bind((address, port))
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        return _complain(EngineError(f"Cannot listen on {host}, port {port}: {reason}."))
    if not secret_files.is_loopback(address):
        print(
            "warning: llama.cpp's RPC protocol has no authentication. "
            f"Whoever can reach port {port} can run code on this machine.",
            file=sys.stderr,
        )
    threads = threads or psutil.cpu_count(logical=False) or 1
    command = [sys.executable, "-P", "-m", "engine.worker", f"{address}:{port}", str(threads)]
    if sys.platform != "win32":
        os.execv(command[0], command)
    return subprocess.call(command)


def manage_users(action: str, name: str, key_files: list[Path], admin: bool, days: int) -> int:
    try:
        if action == "add":
            print(_described(name, users.add(name, key_files, admin)))
        elif action == "remove":
            users.remove(name)
            print(f"{name} has been removed, with all keys and tokens. A running server now ends their runs.")
        elif action == "token":
            print(users.token(name, days))
        else:
            print("\n".join(_described(*each) for each in users.read().items()) or "There are no users.")
    except EngineError as error:
        return _complain(error)
    return 0


def _described(name: str, user: users.User) -> str:
    keys = f", {counted(len(user.keys), 'public key')}" if user.keys else ""
    return f"{name}: {'administrator' if user.admin else 'user'}{keys}"
