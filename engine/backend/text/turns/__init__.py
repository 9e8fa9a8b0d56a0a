"""Parses a generated turn into reasoning, content and tool calls, in the form of the model's family."""

from engine.backend.text.turns.calls import ToolCall
from engine.backend.text.turns.format import Turn, TurnFormat, format_of
from engine.backend.text.turns.parser import Part, TurnParser

__all__ = ["Part", "ToolCall", "Turn", "TurnFormat", "TurnParser", "format_of"]
