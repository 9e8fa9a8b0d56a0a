"""Bookkeeping for what runs hold and share: pools, pointers, masks, cached logits and the store."""
