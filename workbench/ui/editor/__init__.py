"""Holds the tabbed source editor."""
