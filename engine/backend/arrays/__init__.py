"""Computes with arrays, and reads them from files. Only `operations` imports torch."""
