"""Folds events into the tree of a run's tokens."""
