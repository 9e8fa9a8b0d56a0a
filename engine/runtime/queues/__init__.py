"""Queues and the passes that a guest lays out itself. Pie's components and `inferlet.Queue` use these."""
