"""The runs that the window knows, which are folded from events."""
