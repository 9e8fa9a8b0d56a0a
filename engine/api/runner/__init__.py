"""The compact interface that our Python SDK calls. Private."""

from engine.api.runner import contexts, debugger, experiments, messages, models, queues, runtime, values

INTERFACES = [
    runtime.interface,
    models.interface,
    contexts.interface,
    values.interface,
    queues.interface,
    experiments.interface,
    messages.interface,
    debugger.interface,
]
