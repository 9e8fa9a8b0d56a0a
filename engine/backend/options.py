"""Checks a model's options, and fills in those that depend on the machine."""

import psutil

from engine.protocol.errors import EngineError
from engine.protocol.values import BASE_KV_TOKENS, MAX_KV_TOKENS, MAX_THREADS, ModelOptions


def usable_cores() -> int:
    """Returns the number of physical cores, or fewer if this process is confined to fewer."""
    process = psutil.Process()
    allowed = len(process.cpu_affinity() or ()) if hasattr(process, "cpu_affinity") else 0
    physical = psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    return min(physical, allowed or physical)


def thread_count(options: ModelOptions) -> int:
    return options.threads or usable_cores()


def pool_tokens(options: ModelOptions) -> int:
    """Returns the pool's size. A default that has not been fitted to the free memory is the base size."""
    return options.kv_tokens or BASE_KV_TOKENS


def check_options(options: ModelOptions) -> None:
    if options.kv_tokens is not None and not 1 <= options.kv_tokens <= MAX_KV_TOKENS:
        raise EngineError(f"--kv-tokens must be from 1 to {MAX_KV_TOKENS:,}, not {options.kv_tokens:,}.")
    if options.threads is not None and not 1 <= options.threads <= MAX_THREADS:
        raise EngineError(f"--threads must be from 1 to {MAX_THREADS}, not {options.threads}.")
