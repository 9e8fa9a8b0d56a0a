"""The contexts of the Python SDK: their tokens, their pages, and what can be drawn or read from them."""
