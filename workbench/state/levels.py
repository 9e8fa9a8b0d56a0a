"""Defines the two levels at which events are kept: in full, or as a summary."""

from typing import Literal

from engine.protocol import events

Level = Literal["full", "summary"]

_SUMMARY = {
    *(events.EngineStarted, events.Gap, events.ModelLoaded, events.ModelUnloaded, events.EnginePaused),
    *(events.Progress, events.JobEnded, events.Notice, events.ContextEvicted, events.RequestRefused),
    *(events.RunStarted, events.RunWaiting, events.RunBlocked, events.RunProgress, events.RunEnded),
    *(events.Output, events.Logged, events.Plotted, events.BreakpointLogged),
    *(events.MessageSent, events.MessageReceived, events.MailPosted, events.MessageDropped),
    *(events.BlobSent, events.BlobReceived, events.Broadcast, events.SubscriptionChanged),
    *(events.ToolCalled, events.ToolReturned, events.ModuleWanted, events.ModuleRead, events.StoreChanged),
}
# These are the `type` fields of the events that a summary leaves out.
DETAIL_TYPES = {kind.__struct_config__.tag for kind in events.Event.__subclasses__() if kind not in _SUMMARY}


def in_summary(event: events.Event) -> bool:
    """A summary keeps what runs said and did, but not their tokens, passes, pages, pauses or tapes."""
    return type(event) in _SUMMARY
