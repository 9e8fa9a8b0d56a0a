"""The tree of a run's tokens, which is folded from events."""
