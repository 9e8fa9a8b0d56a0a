"""Starts the user's program inside the sandbox, and reports how it went."""
