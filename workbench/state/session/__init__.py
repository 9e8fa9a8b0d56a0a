"""Folds the engine's events into the runs that the window knows."""
