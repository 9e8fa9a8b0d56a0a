"""Folds events into queues, pages, messages and their timings."""
