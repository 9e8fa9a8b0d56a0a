"""What guests can call: the WIT files, and one module for each interface."""

from engine.api import contexts, messages, models, runtime
from engine.sandbox import wasi

INTERFACES = [*wasi.INTERFACES, runtime.interface, models.interface, contexts.interface, messages.interface]
