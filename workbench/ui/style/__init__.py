"""The colours, spacing and icons."""
