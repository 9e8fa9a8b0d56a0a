"""Turns logits into distributions and draws."""
