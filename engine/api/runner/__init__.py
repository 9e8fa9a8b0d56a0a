"""The compact interface that our Python SDK calls. Private."""

from engine.api.runner import contexts, messages, models, runtime

INTERFACES = [runtime.interface, models.interface, contexts.interface, messages.interface]
