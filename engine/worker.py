"""One of llama.cpp's RPC workers, on this machine's GPUs or else its CPU. `pie-workbench worker` starts it."""

import signal
import sys

from engine.protocol.errors import EngineError
from engine.protocol.values import spelled_size
from engine.protocol.versions import wrong_pins


def main(address: str, threads: int) -> str:
    if problem := wrong_pins():
        return f"pie-workbench: {problem}"
    from engine.backend.native import devices

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for a call that never returns
    own = devices.own()
    offered = ", ".join(f"{device.name} ({spelled_size(device.free_bytes() or 0)})" for device in own)
    print(f"Offering {offered} at {address}", flush=True)
    try:
        devices.serve(address, threads, own)
    except EngineError as error:
        return f"pie-workbench: {error}"
    return f"pie-workbench: Cannot listen on {address}."


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2])))
