"""The tabbed source editor."""
