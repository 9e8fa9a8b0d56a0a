"""Tests and measures the engine on a GPU, within ten minutes, and writes a report."""
