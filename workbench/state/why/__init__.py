"""The questions of the Why panel, the inferlets that answer them, and their results."""
