"""Loads a model and serves it: its pools, its thread, and the batches that it runs."""
