"""Bookkeeping for KV pages and cached logits."""
