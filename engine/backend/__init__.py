"""Runs a loaded model: paged decoding, its tokenizer and chat template, and sampling."""
