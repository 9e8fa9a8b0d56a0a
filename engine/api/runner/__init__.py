"""The compact interface that our Python SDK calls. Private."""

from engine.api.runner import contexts, debugger, messages, models, queues, runtime

INTERFACES = [
    runtime.interface,
    models.interface,
    contexts.interface,
    queues.interface,
    messages.interface,
    debugger.interface,
]
