"""The engine's process. `engine.protocol.process` starts it."""

import asyncio
import gc
import os
import sys
import traceback
from typing import IO, Any, NoReturn

from engine.pipes import Pipes
from engine.protocol.process import ANY_VERSIONS, REFUSED, bind_children, claim_pipes
from engine.protocol.versions import wrong_pins


def _crash(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """A bug in a callback would leave runs hanging. Dying tells the client, which offers a restart."""
    if "handle" in context:
        traceback.print_exception(context["exception"])
        os._exit(70)


async def _serve(incoming: IO[bytes], outgoing: IO[bytes]) -> NoReturn:
    from engine.service import Service  # it binds wasmtime's functions, so not before the check of versions

    asyncio.get_running_loop().set_exception_handler(_crash)
    connection = Pipes(incoming, outgoing)
    service = Service(connection)
    await connection.serve(service.handle)
    await service.close()
    os._exit(0)  # a model's thread may be in the middle of a batch, and nothing is left to save


def main() -> None:
    if ANY_VERSIONS not in sys.argv and (problem := wrong_pins()):
        print(problem, file=sys.stderr)
        sys.exit(REFUSED)
    incoming, outgoing = claim_pipes()
    bind_children()
    sys.setswitchinterval(0.001)
    gc.set_threshold(10_000)  # by default, the events of every few tokens would set off a collection
    asyncio.run(_serve(incoming, outgoing))


if __name__ == "__main__":
    main()
