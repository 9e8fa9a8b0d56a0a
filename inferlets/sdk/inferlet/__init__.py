"""The SDK for inferlets: programs that drive a language model from inside the sandbox."""

from inferlet._context import Context, Distribution
from inferlet._generation import Generation
from inferlet._host import ChatError, OutOfResources
from inferlet._messages import receive, send
from inferlet._model import Model, model

__all__ = [
    "ChatError",
    "Context",
    "Distribution",
    "Generation",
    "Model",
    "OutOfResources",
    "model",
    "receive",
    "send",
]
