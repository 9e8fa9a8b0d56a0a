"""The SDK for inferlets: programs that drive a language model from inside the sandbox."""

import sys
from typing import TYPE_CHECKING

if not TYPE_CHECKING and sys.platform != "wasi":
    raise ImportError(
        "inferlet works only inside the sandbox; start your program with `pie-workbench run FILE`"
    )

from inferlet._adapter import Adapter
from inferlet._context import Context
from inferlet._drafts import Drafter
from inferlet._generation import Generation
from inferlet._host import ChatError, OutOfResources
from inferlet._messages import (
    Subscription,
    broadcast,
    receive,
    receive_blob,
    send,
    send_blob,
    store,
    subscribe,
)
from inferlet._model import Distribution, Model, model, models
from inferlet._queue import Output, Queue
from inferlet._resources import Embedding, Page, export, exports, release
from inferlet._runs import RunFailed, launch, map, plot, span

__all__ = [
    "Adapter",
    "ChatError",
    "Context",
    "Distribution",
    "Drafter",
    "Embedding",
    "Generation",
    "Model",
    "OutOfResources",
    "Output",
    "Page",
    "Queue",
    "RunFailed",
    "Subscription",
    "broadcast",
    "export",
    "exports",
    "launch",
    "map",
    "model",
    "models",
    "plot",
    "receive",
    "receive_blob",
    "release",
    "send",
    "send_blob",
    "span",
    "store",
    "subscribe",
]
