"""Tokens as running text, for every panel that shows them."""
