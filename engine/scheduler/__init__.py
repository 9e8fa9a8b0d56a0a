"""Queues, dependencies and batching. No tensor code."""
