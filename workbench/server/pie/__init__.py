"""Speaks Pie's client protocol: dialect B of `pie-client` 0.2, and the older dialect A of 0.1."""
