"""The SDK for inferlets: programs that drive a language model from inside the sandbox."""

import sys
from typing import TYPE_CHECKING

if not TYPE_CHECKING and sys.platform != "wasi":
    from inferlet._outside import __dir__, __getattr__  # noqa: F401
else:
    from inferlet._adapter import Adapter
    from inferlet._arrays import Array
    from inferlet._chat import ChatRequest, chat_request
    from inferlet._context import Context
    from inferlet._drafts import Drafter
    from inferlet._files import File
    from inferlet._generation import Generation, Scores, TextStream
    from inferlet._host import ChatError, OutOfResources
    from inferlet._logits import Logits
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
    from inferlet._results import log, progress
    from inferlet._runs import RunFailed, launch, map, plot, span
    from inferlet._tools import ToolError, call, tools
    from inferlet._vectors import Vector

__all__ = [
    "Adapter",
    "Array",
    "ChatError",
    "ChatRequest",
    "Context",
    "Distribution",
    "Drafter",
    "Embedding",
    "File",
    "Generation",
    "Logits",
    "Model",
    "OutOfResources",
    "Output",
    "Page",
    "Queue",
    "RunFailed",
    "Scores",
    "Subscription",
    "TextStream",
    "ToolError",
    "Vector",
    "broadcast",
    "call",
    "chat_request",
    "export",
    "exports",
    "launch",
    "log",
    "map",
    "model",
    "models",
    "plot",
    "progress",
    "receive",
    "receive_blob",
    "release",
    "send",
    "send_blob",
    "span",
    "store",
    "subscribe",
    "tools",
]
