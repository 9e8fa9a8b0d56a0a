"""Queues, pages, messages and their times, folded from events. Free of Qt."""
