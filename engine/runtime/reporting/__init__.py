"""Reports what a run does: its events, its tape, and the hooks for its debugger."""
