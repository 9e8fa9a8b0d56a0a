"""The main table: plain work against bare llama.cpp, and structured work against its peers."""

from collections.abc import Callable, Iterator

from benchmarks.racing import Standing
from benchmarks.table import agent, features, long_chat, plain, starting, structured
from benchmarks.table.field import Field

ROWS: dict[str, Callable[[Field], Iterator[Standing]]] = {
    "stream": plain.one_stream,
    "prefill": plain.prefill,
    "batches": plain.batches,
    "slots": plain.slots,
    "probabilities": structured.probabilities,
    "best-of": structured.best_of,
    "beam": structured.beam_search,
    "tree": structured.tree_of_thought,
    "agent": agent.agent,
    "speculation": features.speculation,
    "schema": features.schema,
    "adapters": features.adapters,
    "priority": features.priority,
    "long-chat": long_chat.late_turn,
    "launch": starting.launch,
    "window": starting.window,
}
