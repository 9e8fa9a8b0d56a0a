"""Describes messages as a sequence diagram for the page."""

from collections.abc import Sequence

from workbench.figures.data import Diagram, Label, Link, Span
from workbench.state.spelling import one_line
from workbench.state.traffic.messages import Message

_LONGEST = 40  # A longer message is cut short.
_BREADTH = 64  # The lifelines share this many columns.
_PITCH = 1.3  # A message takes this many rows.


def sequence_of(messages: Sequence[Message], title: str) -> Diagram:
    runs = {run for each in messages for run in (each.sender, *each.receivers) if run}
    ordered = [None, *sorted(runs, key=lambda run: run.number)]
    step = min(max(_BREADTH / len(ordered), 5), _LONGEST)
    places = {run: index * step + 0.2 for index, run in enumerate(ordered)}
    names = {run: f"#{run.number}" if run else "client" for run in ordered}
    labels = [Label(places[run], 0, len(name), Span(name, None, "note")) for run, name in names.items()]
    links = [Link([(x, 0.5), (x, len(messages) * _PITCH + 0.7)]) for x in places.values()]
    for number, message in enumerate(messages, 1):
        ends, lost = [places[run] for run in message.receivers], message.kind == "dropped"
        start, row = ends[0] if lost and ends else places[message.sender], number * _PITCH
        text = f"{message.topic}: {message.text}" if message.kind == "topic" else message.text
        text = "✕ " * (lost or message.failed) + one_line(text[:_LONGEST]) + "…" * (len(text) > _LONGEST)
        labels.append(Label(min([start, *ends]) + 1.5, row - 0.1, len(text), Span(text)))
        links += [Link([(start, row + 0.4), (end, row + 0.4)], True) for end in ends if end != start]
    return Diagram(labels, links, title=title)
